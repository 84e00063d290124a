"""Makes the data that the catalogue ships."""
