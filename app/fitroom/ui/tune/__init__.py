"""The Tune page: the tuner, benchmarks and profiles."""
