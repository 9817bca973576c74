"""Functions as tools: their signatures for a model, and validation of the arguments that they are given."""

from langcode.tools._catalog import Catalog
from langcode.tools._tool import Approver, Tool, ToolCall, as_tool

__all__ = ["Approver", "Catalog", "Tool", "ToolCall", "as_tool"]
