"""Finding models, downloading them and keeping the library."""
