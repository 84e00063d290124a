"""One module for each engine other than llama.cpp. workflows/backends.py chooses among them."""
