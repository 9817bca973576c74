"""The old home of a name that the command line imports."""

from langcode.agent.checks.grading import DEFAULT_TIMEOUT

__all__ = ["DEFAULT_TIMEOUT"]
