"""The tuner's search. It decides what to load next and who won, and loads nothing itself."""
