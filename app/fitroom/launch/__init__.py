"""The one way from a request to a running server."""
