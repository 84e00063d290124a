"""Managing engines: builds, remote servers and workers."""
