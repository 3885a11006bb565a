"""The command line. It parses and prints; the work is done elsewhere."""
