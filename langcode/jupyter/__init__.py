"""The executor: cells in Jupyter kernels."""

from langcode._durations import Duration
from langcode.errors import CellTimeoutError, CheckpointError, Hazard
from langcode.jupyter._executor import (
    Checkpointing,
    Evaluating,
    Executor,
    Holding,
    Stopping,
    Streaming,
    Workspace,
)
from langcode.jupyter._limits import Limits
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._server import JupyterServer
from langcode.jupyter.changes._records import Change, Changes
from langcode.jupyter.checkpoints.files import FileTracking
from langcode.jupyter.client import AsyncJupyter, Jupyter
from langcode.jupyter.client._cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter.client._checkpoint import Checkpoint
from langcode.jupyter.client._files import AsyncFiles, Files
from langcode.jupyter.client._pool import KernelPool, Lease
from langcode.jupyter.client._preview import AsyncPreview, Preview
from langcode.jupyter.output._charts import Chart, Series, Table
from langcode.jupyter.output._events import (
    CellException,
    ExecutionEvent,
    ExecutionResult,
    ImageString,
    Status,
)
from langcode.jupyter.workspace import FileInfo, Variable

__all__ = [
    "AsyncCellStream",
    "AsyncFiles",
    "AsyncJupyter",
    "AsyncPreview",
    "CellException",
    "CellStream",
    "CellTimeoutError",
    "Change",
    "Changes",
    "Chart",
    "Checkpoint",
    "CheckpointError",
    "Checkpointing",
    "Duration",
    "Evaluating",
    "EventHandler",
    "ExecutionEvent",
    "ExecutionResult",
    "Executor",
    "FileInfo",
    "FileTracking",
    "Files",
    "Hazard",
    "Holding",
    "ImageString",
    "Jupyter",
    "JupyterServer",
    "KernelPool",
    "Lease",
    "Limits",
    "Preview",
    "RestoreReport",
    "Sandbox",
    "Series",
    "Status",
    "Stopping",
    "Streaming",
    "Table",
    "Variable",
    "Workspace",
]
