"""Pure functions from a machine, a shape and options to a plan."""
