"""The scan of this machine, and its live readings."""
