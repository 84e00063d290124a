"""Windows Python, Qt and llama-server, under Wine, on x86-64 Debian. Nothing is installed."""
