"""The executor: cells in Jupyter kernels."""

from langcode.errors import CellTimeoutError, CheckpointError
from langcode.jupyter._checkpoint import Checkpoint
from langcode.jupyter._events import ExecutionEvent, ExecutionResult, ImageString
from langcode.jupyter._facades import AsyncJupyter, Jupyter
from langcode.jupyter._limits import Limits
from langcode.jupyter._pool import KernelPool
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._server import JupyterServer
from langcode.jupyter.workspace import FileInfo, Variable

__all__ = [
    "AsyncJupyter",
    "CellTimeoutError",
    "Checkpoint",
    "CheckpointError",
    "ExecutionEvent",
    "ExecutionResult",
    "FileInfo",
    "ImageString",
    "Jupyter",
    "JupyterServer",
    "KernelPool",
    "Limits",
    "Sandbox",
    "Variable",
]
