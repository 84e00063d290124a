"""Servers that are not ours: on another computer, or hosted."""
