"""Widgets and adapters that every page uses."""
