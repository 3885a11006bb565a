"""Generation with vLLM: through a server, or in the training process."""
