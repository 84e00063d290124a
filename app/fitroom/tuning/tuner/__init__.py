"""The tuner's search. It decides what to load next and which settings won, but loads nothing."""
