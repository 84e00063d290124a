"""Installing, updating and adding engines, remote servers and workers."""
