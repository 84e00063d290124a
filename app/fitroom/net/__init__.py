"""HTTP, downloads and ports."""
