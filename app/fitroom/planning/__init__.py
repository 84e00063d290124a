"""Pure functions from a machine, a shape and wishes to a plan."""
