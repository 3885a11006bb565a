"""Trainers that learn from what the model itself generates."""
