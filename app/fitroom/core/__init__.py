"""Frozen values, errors, progress and cancellation. Standard library only."""
