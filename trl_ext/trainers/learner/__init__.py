"""The model in training, and all that can be done with it: sample, score, take a gradient, and step."""
