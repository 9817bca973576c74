"""Every error that langcode raises.

LangcodeError
├── UsageError (ValueError)         an invalid argument
│   └── UsageTypeError (TypeError)  ... because of its type
├── MissingExtraError (ImportError) an optional dependency is not installed
├── KernelError                     a kernel cannot be started, or cannot do what was asked
│   ├── EvaluationError             an expression raised an exception in the kernel
│   ├── NoAnswerError               an expression timed out, or its kernel died
│   ├── ResourceError (OSError)     the host is out of descriptors, disk or memory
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
from dataclasses import dataclass
from typing import Any, Literal


class LangcodeError(Exception):
    """The root of every error that langcode raises."""


class UsageError(LangcodeError, ValueError):
    """An argument is invalid, or calls were made in the wrong order."""


class UsageTypeError(UsageError, TypeError):
    """An argument of the wrong type."""


class MissingExtraError(LangcodeError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class KernelError(LangcodeError):
    """A kernel cannot be started or reached, or cannot do what was asked."""


class EvaluationError(KernelError):
    """An expression given to `evaluate` raised an exception called `name`, with this `message`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name, self.message = name, message

    def __str__(self) -> str:
        return f"The kernel answered with {self.name}: {self.message}"


class NoAnswerError(KernelError):
    """The kernel did not finish evaluating an expression.

    Attributes:
        reason: What happened instead, as a sentence.
        timed_out: Whether the expression ran past its timeout.
        state_lost: Whether the kernel's variables went with it.
    """

    def __init__(self, reason: str, timed_out: bool = False, state_lost: bool = False) -> None:
        super().__init__(reason, timed_out, state_lost)
        self.reason, self.timed_out, self.state_lost = reason, timed_out, state_lost

    def __str__(self) -> str:
        return f"The kernel did not answer langcode's own request. {self.reason}"


class ResourceError(KernelError, OSError):
    """The host is out of file descriptors, disk space or memory. `errno` says which."""


class SandboxError(KernelError):
    """The sandbox could not be set up, so no kernel was started."""


class RemoteError(KernelError):
    """A Jupyter server could not be reached, or refused a request."""


class SessionClosedError(KernelError):
    """The session is closed, or belongs to the process that this one was forked from."""


class CellTimeoutError(LangcodeError, TimeoutError):
    """A cell ran past its timeout. `result` is an `ExecutionResult` with its output so far."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[CellTimeoutError], tuple[str, Any]]:
        return type(self), (str(self), self.result)


@dataclass(frozen=True)
class Hazard:
    """Something that makes it unsafe to fork a kernel for an exact checkpoint, such as a running thread.

    Attributes:
        kind: What sort of thing it is.
        description: A phrase that names it, such as "the file /data/sales.db is open for writing".
    """

    kind: Literal["thread", "file", "connection", "process", "device"]
    description: str


class CheckpointError(LangcodeError):
    """A checkpoint cannot be taken or restored. If it would have been unsafe, `hazards` lists the causes."""

    def __init__(self, *args: object, hazards: Sequence[Hazard] = ()) -> None:
        super().__init__(*args)
        self.hazards = tuple(hazards)


class WorkspaceError(LangcodeError):
    """A file, value or package cannot reach or leave the kernel."""


class ToolError(LangcodeError):
    """A function cannot serve as a tool, or was given arguments that do not fit it."""


class ModelError(LangcodeError):
    """The model gave no reply.

    Attributes:
        status: The HTTP status of the server's refusal, or None if there was none.
        attempts: When a `CodeAgent` was asking, each `Attempt` that it had made.
        usage: When a `CodeAgent` was asking, the `Usage` of the replies that it had got for that question.
    """

    attempts: Sequence[Any] = ()
    usage: Any = None

    def __init__(self, *args: object, status: int | None = None) -> None:
        super().__init__(*args)
        self.status = status


class DocsError(LangcodeError):
    """Documentation cannot be loaded, searched or saved."""


class PlanError(LangcodeError):
    """A Chain-of-Abstraction plan cannot be run."""


class AutogramError(LangcodeError):
    """An autogram cannot be compiled, run or resumed."""


class DataError(LangcodeError):
    """A file or a stored record cannot be read."""
