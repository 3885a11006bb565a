"""The named preference methods. Each holds only what sets it apart from `PairedTrainer`."""
