"""The old home of a name that the command line imports."""

from langcode.agent.rendering.headline import headline

__all__ = ["headline"]
