"""Benchmarks, the tuner and profiles."""
