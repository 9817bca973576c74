"""Files, variables, host functions and packages: what crosses between the host and a kernel."""

from langcode.jupyter.workspace._records import FileInfo, Variable

__all__ = ["FileInfo", "Variable"]
