"""Confining a local kernel."""
