"""Connecting coding agents and other programs to the server."""
