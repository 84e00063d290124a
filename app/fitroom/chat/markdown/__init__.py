"""Markdown as a flat list of blocks, read a little at a time. Nothing in it is ever HTML."""
