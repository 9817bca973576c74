"""The executor: cells in Jupyter kernels."""

from langcode.jupyter._events import ExecutionEvent, ExecutionResult, ImageString

__all__ = ["ExecutionEvent", "ExecutionResult", "ImageString"]
