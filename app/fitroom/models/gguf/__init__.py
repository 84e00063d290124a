"""GGUF headers, and what they say about a model's size in memory."""
