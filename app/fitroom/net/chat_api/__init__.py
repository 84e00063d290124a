"""OpenAI's chat protocol from the client's side, in each engine's dialect."""
