"""The executor: cells in Jupyter kernels."""

from langcode._support.arguments import Duration
from langcode.errors import CellTimeoutError, CheckpointError, Hazard
from langcode.jupyter._changes import Change, Changes
from langcode.jupyter._checkpoints.copied import left_out_of
from langcode.jupyter._checkpoints.journaled import FileTracking
from langcode.jupyter._client.cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter._client.checkpoint import Checkpoint
from langcode.jupyter._client.files import AsyncFiles, Files
from langcode.jupyter._client.pool import KernelPool, Lease
from langcode.jupyter._client.preview import AsyncPreview, Preview
from langcode.jupyter._client.sessions import AsyncJupyter, Jupyter
from langcode.jupyter._executor import (
    Checkpointing,
    Comparing,
    Evaluating,
    Executor,
    Holding,
    Queueing,
    Stopping,
    Streaming,
    Workspace,
)
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.charts import Chart, Series, Table
from langcode.jupyter._output.events import (
    CellException,
    ExecutionEvent,
    ExecutionResult,
    ImageString,
    Status,
)
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._server import JupyterServer
from langcode.jupyter._snapshot import Snapshot
from langcode.jupyter._workspace import FileInfo, Variable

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
    "Comparing",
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
    "Queueing",
    "RestoreReport",
    "Sandbox",
    "Series",
    "Snapshot",
    "Status",
    "Stopping",
    "Streaming",
    "Table",
    "Variable",
    "Workspace",
    "left_out_of",
]
