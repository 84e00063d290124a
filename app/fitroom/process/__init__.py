"""Child processes: starting them, reading their output, and ending them."""
