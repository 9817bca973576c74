"""Plumbing that the whole library shares. It knows nothing of sessions, models or agents."""
