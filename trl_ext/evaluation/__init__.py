"""Measure models, compare methods, and report on both."""
