"""Saving a conversation as JSON, loading it, and undoing a turn that failed."""
