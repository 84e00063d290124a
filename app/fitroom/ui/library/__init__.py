"""The Library page: downloads, and the models on this computer."""
