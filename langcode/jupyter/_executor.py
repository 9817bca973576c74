"""What an agent needs of the thing that runs its code. Only `Executor` is required.

Each method may be sync or async. Agents use the other protocols where they find them.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from langcode.jupyter.output._events import ExecutionResult
from langcode.jupyter.workspace._records import Variable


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
    """An executor that can answer the agent's own questions without a cell in its history."""

    def evaluate(self, expression: str, timeout: float | None = None) -> Any:
        """Return the value of a Python expression, which is JSON data, in the cells' namespace.

        Raises:
            EvaluationError: If the expression raised an exception.
            NoAnswerError: If it timed out, or the kernel died.
        """
        ...


class Holding(Protocol):
    """An executor that several callers share."""

    def hold(self) -> Any:
        """Return a context manager, sync or async, that gives an executor for this caller's use alone."""
        ...


class Workspace(Protocol):
    """An executor that describes its variables, and lets cells call the host's functions."""

    def variables(self) -> Mapping[str, Variable] | Awaitable[Mapping[str, Variable]]:
        """Return the variables that cells have made, by name."""
        ...

    def expose(self, function: Callable[..., Any], name: str | None = None) -> object:
        """Let cells call this function. An agent that has tools needs it."""
        ...
