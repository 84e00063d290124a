"""How a request and a profile become a plan."""
