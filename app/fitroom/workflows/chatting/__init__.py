"""Conversations, and the answers in flight."""
