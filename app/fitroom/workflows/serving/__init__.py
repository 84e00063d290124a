"""Launching a server, keeping it alive and watching it."""
