"""Choosing, installing and updating llama.cpp."""
