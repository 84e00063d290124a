"""Fitroom. These modules are internal: the command line and its files are the public surface."""

__version__ = "0.2.0"
