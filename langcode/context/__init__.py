"""Documentation as context for a model."""
