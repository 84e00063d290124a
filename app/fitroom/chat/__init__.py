"""The streaming client and stored conversations."""
