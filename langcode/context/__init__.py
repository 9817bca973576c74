"""Documentation as a model's context: loading it, fitting it to a budget, and searching it."""

from langcode.context._docs import Docs
from langcode.context._loading import Source
from langcode.context._passages import Passage

__all__ = ["Docs", "Passage", "Source"]
