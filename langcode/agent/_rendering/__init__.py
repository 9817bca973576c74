"""Runs and replies as a person sees them: in a notebook, a terminal or a file."""
