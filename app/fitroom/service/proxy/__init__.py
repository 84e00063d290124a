"""Passes the requests of OpenAI's and Anthropic's protocols on to the engines."""
