"""The programs that run a model, with a folder for each kind."""
