"""Reads files and folders into documents that a model can be given."""
