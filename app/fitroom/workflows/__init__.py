"""What a user asks for, as blocking functions, and the Runtime that owns what lives long."""
