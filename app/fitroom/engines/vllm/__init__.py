"""vLLM, started from the user's own install."""
