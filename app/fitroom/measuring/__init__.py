"""Benchmarks, try-ons and the tuner."""
