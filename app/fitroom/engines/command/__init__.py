"""Engines that Fitroom knows only by their command lines."""
