"""What cells changed: variables, files, and calls of exposed functions."""
