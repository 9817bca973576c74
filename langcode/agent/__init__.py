"""The generate, check and retry agent."""
