"""Ollama, vLLM, remote servers and RPC workers. backends.py chooses among the first three."""
