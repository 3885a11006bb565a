"""One optimiser step: its rows, its packs on each process, and its metrics."""
