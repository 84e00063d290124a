"""The programs that run a model: install, probe, supervise, diagnose."""
