"""Editing, importing and exporting profiles."""
