"""Choose settings for the user, and check that models and machines work."""
