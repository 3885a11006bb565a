"""GGUF files for llama.cpp and Ollama. llama.cpp's own tools write them, and its server checks them."""
