"""llama.cpp's server and its tools."""
