"""Chain-of-Abstraction."""
