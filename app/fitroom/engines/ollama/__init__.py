"""Ollama, through its daemon."""
