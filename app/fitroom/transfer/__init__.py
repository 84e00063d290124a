"""HTTP sessions, and resumable, verified downloads."""
