"""Timing a model on a private engine, for Try on, benchmarks and the tuner."""
