"""Ways in: thin layers over the public API."""
