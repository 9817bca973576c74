"""Calling the functions of `kernel/folder/` on the machine that has the working folder."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from langcode._concurrency import call_user
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._inject import expression
from langcode.jupyter.workspace._requests import Session


class Disk:
    """A working folder, and the store of its files' contents.

    For a local kernel the host does the work, so it needs no live kernel, and a sandbox cannot reach the store.
    """

    def __init__(self, *, is_local: bool) -> None:
        self.root = self.store = ""
        self._is_local = is_local
        self._remove_store: Callable[[], object] = lambda: None

    @classmethod
    async def open(cls, session: Session, *, is_hidden: bool) -> Disk:
        """A local folder `is_hidden` from the host if it exists only inside a sandbox."""
        folder = (await session.ready()).folder
        disk = cls(is_local=folder is not None and not is_hidden)
        disk.root, disk.store = await disk.call(session, "scanning:locate", root=folder)
        if disk._is_local:
            disk._remove_store = weakref.finalize(disk, _remove_store, disk.store, os.getpid())
        return disk

    @property
    def store_within(self) -> list[str]:
        """The store as a pattern to exclude, for a working folder that holds the temporary folder."""
        root, store = (path.replace("\\", "/").rstrip("/") for path in (self.root, self.store))
        return [store.removeprefix(root)] * store.startswith(f"{root}/")

    async def call(self, session: Session, target: str, **arguments: Any) -> Any:
        """Raises `CheckpointError` if the function cannot be run."""
        try:
            if not self._is_local:
                return await session.call(f"jupyter.kernel.folder.{target}", arguments)
            module, _, name = target.partition(":")
            function = getattr(import_module(f"langcode.jupyter.kernel.folder.{module}"), name)
            return await call_user(function, None, **arguments)
        except (KernelError, OSError) as error:
            raise CheckpointError(
                f"The working folder cannot be tracked: {str(error).rstrip('.')}."
            ) from error

    def close(self) -> str | None:
        """Delete a local store. For a remote one, return an expression with which a kernel can."""
        if self._is_local:
            threading.Thread(target=self._remove_store).start()
            return None
        arguments = {"store": self.store, "digests": None}
        return expression("jupyter.kernel.folder.contents:forget", arguments, with_sources=True)


def _remove_store(store: str, owner: int) -> None:
    if os.getpid() == owner:
        import_module("langcode.jupyter.kernel.folder.contents").forget(None, store, None)
