"""Conversational agents as graphs."""
