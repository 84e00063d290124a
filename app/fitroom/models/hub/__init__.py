"""Hugging Face and its mirrors: addresses, tokens, listings and search."""
