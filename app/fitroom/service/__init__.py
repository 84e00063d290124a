"""The process that runs the models of one data folder, for every front end."""
