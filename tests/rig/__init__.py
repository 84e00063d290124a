"""Real engines, stand-in models, simulated cards and loopback servers for the tests."""
