"""Conversations: storing them, attaching files, and getting answers."""
