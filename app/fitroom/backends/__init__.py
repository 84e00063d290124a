"""The kinds of engine. Each has a folder here, and a line in registry.py."""
