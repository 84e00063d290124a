"""Model files: headers, the catalogue, hub listings and the local library."""
