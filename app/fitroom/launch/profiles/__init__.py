"""Saved settings for a model, and which of them a launch starts from."""
