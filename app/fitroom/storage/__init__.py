"""Where data lies, and how it is kept safe."""
