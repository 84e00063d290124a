"""Large files that take no room. On Windows, truncate() would write out every zero."""

from fitroom.measuring.hollow import extend_with_hole


def extend(path, size_bytes):
    """Make the file this long, and create it if need be. What is skipped later stays a hole."""
    path.touch()
    if size_bytes > path.stat().st_size:
        with path.open("r+b") as file:
            extend_with_hole(file, size_bytes)
