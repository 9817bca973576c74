"""The name under which `displays.py` calls `describe_table`."""

from .values import describe_table as describe

__all__ = ["describe"]
