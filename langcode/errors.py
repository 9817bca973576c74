"""Every error that langcode raises.

LangcodeError
├── UsageError (ValueError)         an argument that cannot be right
│   └── UsageTypeError (TypeError)  ... because of its type
├── MissingExtraError (ImportError) an optional dependency is not installed
├── KernelError                     no kernel can be had, or it cannot do what was asked
│   ├── SandboxError
│   ├── RemoteError
│   └── SessionClosedError
├── CellTimeoutError (TimeoutError)
├── CheckpointError
├── WorkspaceError                  a file, value or package that cannot reach or leave a kernel
├── ToolError
├── ModelError
├── DocsError
├── PlanError
├── AutogramError
└── DataError                       a file or stored record that cannot be read

Code that fails in a cell is a result, not an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcode.agent import Attempt
    from langcode.jupyter import ExecutionResult


class LangcodeError(Exception):
    """The root of every error that langcode raises."""


class UsageError(LangcodeError, ValueError):
    """An argument, or an order of calls, that cannot be right."""


class UsageTypeError(UsageError, TypeError):
    """An argument of the wrong type."""


class MissingExtraError(LangcodeError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class KernelError(LangcodeError):
    """No kernel can be had, or it cannot do what was asked."""


class SandboxError(KernelError):
    """The sandbox could not be set up, so no kernel was started."""


class RemoteError(KernelError):
    """A Jupyter server could not be reached, or refused a request."""


class SessionClosedError(KernelError):
    """The session is closed, or belongs to the process that this one was forked from."""


class CellTimeoutError(LangcodeError, TimeoutError):
    """A cell ran past its timeout. `result` holds its output so far."""

    def __init__(self, message: str, result: ExecutionResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[CellTimeoutError], tuple[str, ExecutionResult]]:
        return type(self), (str(self), self.result)


class CheckpointError(LangcodeError):
    """A checkpoint would be unsafe, is unsupported here, or is gone."""


class WorkspaceError(LangcodeError):
    """A file, value or package cannot reach or leave the kernel."""


class ToolError(LangcodeError):
    """A function cannot serve as a tool, or was given arguments that do not fit it."""


class ModelError(LangcodeError):
    """The model gave no reply. When an agent was asking, `attempts` holds the ones that it had made."""

    attempts: Sequence[Attempt] = ()


class DocsError(LangcodeError):
    """Documentation cannot be loaded, searched or saved."""


class PlanError(LangcodeError):
    """A Chain-of-Abstraction plan cannot be run."""


class AutogramError(LangcodeError):
    """An autogram cannot be compiled, run or resumed."""


class DataError(LangcodeError):
    """A file or a stored record cannot be read."""
