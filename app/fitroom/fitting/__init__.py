"""What fits and how fast: the scan, plans, the table of quants and Try on."""
