"""A program as a web page that shows its graph."""
