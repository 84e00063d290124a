"""How the window and the commands use the service."""
