"""Parses Markdown incrementally into a flat list of blocks. Nothing is ever treated as HTML."""
