"""The Models page: which quants fit, and how fast they will run."""
