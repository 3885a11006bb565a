"""Prompts in, completions out: locally or from vLLM, in one turn or several."""
