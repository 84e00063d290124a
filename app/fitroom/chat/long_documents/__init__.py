"""Lets a model answer from a document that is not sent whole."""
