"""The old home of names that `langcode.evals` imports."""

from langcode._text import clip
from langcode.agent.prompting.text import CODE_CHARS, OUTPUT_CHARS, fence

__all__ = ["CODE_CHARS", "OUTPUT_CHARS", "clip", "fence"]
