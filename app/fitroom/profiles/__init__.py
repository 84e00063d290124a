"""Named settings for a model on a machine: their store, their file, and commands in and out."""
