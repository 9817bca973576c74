"""`UndoableValue`: something that the front keeps, and that goes back and forward with the notebook's variables."""

from typing import Generic, TypeVar

from langcode.jupyter._adapter import ExecutorAdapter
from langcode.jupyter._client.sessions import AsyncJupyter

T = TypeVar("T")


class UndoableValue(Generic[T]):
    """Each value is filed under the latest entry of the session's transcript, which follows every restore."""

    def __init__(self) -> None:
        self._values: dict[str, T] = {}

    async def get(self, jupyter: AsyncJupyter) -> T | None:
        """Return the latest value that was set and has not been undone."""
        return next((self._values[key] for key in await _newest_first(jupyter) if key in self._values), None)

    async def set(self, jupyter: AsyncJupyter, value: T) -> None:
        self._values[(await _newest_first(jupyter))[0]] = value


async def _newest_first(jupyter: AsyncJupyter) -> list[str]:
    """The ids of the entries whose effects are in the kernel, and last "" for the empty kernel."""
    return [*(each.id for each in reversed(await ExecutorAdapter(jupyter).live_entries()) if each.id), ""]
