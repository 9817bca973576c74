"""Files, variables, host functions and packages: what crosses between the host and a kernel."""

from langcode.jupyter._workspace.records import FileInfo, Variable

__all__ = ["FileInfo", "Variable"]
