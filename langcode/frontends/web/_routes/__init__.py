"""The HTTP routes, by what they concern."""
