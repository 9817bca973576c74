"""The protocols of an executor, the object that runs an agent's code. Only `Executor` is required.

Each method may be sync or async. An agent uses an optional protocol if the executor has its methods, and treats
langcode's own sessions no differently.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from langcode.jupyter._changes import Changes
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._workspace.records import Variable


@runtime_checkable
class Executor(Protocol):
    """Runs Python cells in one namespace that lasts from cell to cell.

    `Jupyter` and `AsyncJupyter` are executors, and so is any object of yours with this one method.
    """

    def run_cell(
        self, code: str, timeout: float | None = None
    ) -> ExecutionResult | Awaitable[ExecutionResult]:
        """Run code to its end.

        Args:
            code: Python source.
            timeout: How many milliseconds it may run, or None for no limit.

        Returns:
            What it printed and how it ended. An exception in the code is a result. So is running past the
            timeout, with `status="timeout"`, though you may raise `TimeoutError` instead.

        Raises:
            Exception: Anything, if the executor itself is broken. It ends the agent's run.
        """
        ...


class Streaming(Protocol):
    """An executor whose output can be shown while the cell runs."""

    def stream_cell(self, code: str, timeout: float | None = None) -> Any:
        """Start a cell.

        Returns:
            A context manager, sync or async. It gives an iterator of `ExecutionEvent`, which has the cell's
            `result` as an attribute once it has ended.
        """
        ...


class Stopping(Protocol):
    """An executor whose running cell can be interrupted."""

    def stop_execution(self) -> object:
        """Interrupt the running cell. This is called while `run_cell` waits, perhaps from another thread."""
        ...


class Checkpointing(Protocol):
    """An executor that can go back in time. Agents then roll failed attempts back, and try several candidates."""

    def checkpoint(self) -> Any:
        """Return any object that stands for the present state. Its `close()`, if it has one, is called after.

        It is also given `exact`, `files` and `provisional`, as `Jupyter.checkpoint` is, if it has those parameters.

        Raises:
            CheckpointError: If the state cannot be kept just now. The agent goes on without a rollback.
        """
        ...

    def restore(self, point: Any) -> object:
        """Go back to the state that `checkpoint` returned.

        Returns:
            A `RestoreReport` that names what did not go back. Anything else means that all variables did.
        """
        ...


class Evaluating(Protocol):
    """An executor that can evaluate an expression without running a cell. Agents use that to look at the kernel."""

    def evaluate(self, expression: str, timeout: float | None = None) -> Any:
        """Return the value of a Python expression, which is JSON data, in the cells' namespace.

        Raises:
            EvaluationError: If the expression raised an exception.
            NoAnswerError: If it timed out, or the kernel died.
        """
        ...


class Holding(Protocol):
    """An executor that several callers share, and that one of them can reserve for a series of calls."""

    def hold(self) -> Any:
        """Return a context manager, sync or async, that gives an executor for this caller's use alone."""
        ...


class Comparing(Protocol):
    """An executor that lists what cells changed. Without this, agents compare its variables, and not its files.

    Either method may have a keyword parameter `along`, and so may `Workspace.variables`. It is then given an opaque
    batch of the agent's other look-ups. Pass that on to the same method of a session, which answers them all with one
    request to its kernel. Otherwise each look-up makes a request of its own.
    """

    def take_snapshot(self, code: str, point: Any) -> Any:
        """Return any object that notes the state before `code` runs. `point` is a checkpoint of it, or None."""
        ...

    def changes_since(self, snapshot: Any) -> Changes | Awaitable[Changes]:
        """Return what has changed since `take_snapshot` returned this object."""
        ...


class Queueing(Protocol):
    """An executor that puts concurrent calls in order by itself, so that agents need no lock or thread for it.

    Its async form takes a `Duration` as a timeout, and stops a cell whose caller is cancelled. `as_async` counts
    only if the executor's own class defines it: a subclass or a wrapper may have a `run_cell` that it would skip.
    """

    def as_async(self) -> Any:
        """Return the same executor with async methods."""
        ...

    def as_sync(self) -> Any:
        """Return the same executor with blocking methods."""
        ...

    def check_usable(self) -> None:
        """Raise if a call from here could never have its turn."""
        ...

    def lend(self) -> AbstractContextManager[object]:
        """On a held executor: within the block, calls through the original object join the hold."""
        ...


class Workspace(Protocol):
    """An executor that describes its variables, and lets cells call the host's functions."""

    def variables(self) -> Mapping[str, Variable] | Awaitable[Mapping[str, Variable]]:
        """Return the variables that cells have made, by name."""
        ...

    def expose(self, function: Callable[..., Any], name: str | None = None) -> object:
        """Let cells call this function. An agent that has tools needs it."""
        ...
