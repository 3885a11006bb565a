"""What every run has, whatever it trains: a folder, checkpoints, data and metrics."""
