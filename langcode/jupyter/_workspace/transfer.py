"""Moves bytes between the host and a kernel, in a series of calls that each carry one chunk."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol, TypeVar

import anyio

from langcode._kernel.transfer.wire import CHUNK_BYTES, Refusal
from langcode._support.kernel_calls import KernelCall, KernelCallError, Route
from langcode.errors import LangcodeError, WorkspaceError
from langcode.jupyter._backends.interface import Kernel

T = TypeVar("T")

_CLEAN_UP_SECONDS = 3


class KernelAccess(Protocol):
    """The part of `Kernels` that calls a session's kernel. The caller must have the session's turn."""

    async def ready(self) -> Kernel: ...

    async def call(self, call: KernelCall[T], route: Route | None = None) -> T: ...


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Turn a failure in the block into a `WorkspaceError` whose message starts "Cannot {action}".

    A kernel can send an answer of any shape, so errors such as `TypeError` are reported as a malformed answer.
    """
    try:
        yield
    except KernelCallError as error:
        raise WorkspaceError(f"Cannot {action}: {error.reason}.") from None
    except LangcodeError:
        raise
    except Refusal as refusal:
        raise WorkspaceError(f"Cannot {action}: {refusal}.") from None
    except OSError as error:
        raise WorkspaceError(f"Cannot {action}: {error}.") from error
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise WorkspaceError(f"Cannot {action}: the kernel's answer is malformed.") from error


class Transfer:
    """A series of calls whose chunks take one route. The kernel knows the transfer by its `id`."""

    def __init__(self, kernels: KernelAccess, route: Route) -> None:
        self.id = uuid.uuid4().hex
        self._kernels, self._route = kernels, route

    async def call(self, call: KernelCall[T]) -> T:
        return await self._kernels.call(call, self._route)


@contextlib.asynccontextmanager
async def transferring(
    kernels: KernelAccess, abandon: Callable[[str], KernelCall[None]] | None = None
) -> AsyncIterator[Transfer]:
    """Give a `Transfer` for a block. If the block fails, the call `abandon(transfer.id)` cleans up in the kernel."""
    with contextlib.closing(_fastest_route(await kernels.ready())) as route:
        transfer = Transfer(kernels, route)
        try:
            yield transfer
        except BaseException:
            if abandon is not None:
                with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True), contextlib.suppress(Exception):
                    await kernels.call(abandon(transfer.id))
            raise


def _fastest_route(kernel: Kernel) -> Route:
    if kernel.shared_folder is not None:
        with contextlib.suppress(OSError):  # If the disk is full, for example, use another route.
            return _FileRoute(kernel.shared_folder)
    # Buffers come back on iopub, which would also send them to the browser of a notebook's owner.
    return _BufferRoute() if kernel.carries_buffers and kernel.is_ours else Route()


class _BufferRoute(Route):
    """Sends a chunk as the binary buffer of a Jupyter message, which avoids base64."""

    def __init__(self) -> None:
        super().__init__()
        self.description = {"by": "buffer"}

    def send(self, chunk: bytes) -> str:
        self.buffers[:] = [chunk]
        return ""

    def receive(self, text: str) -> bytes:
        if not self.buffers:
            raise Refusal("the server dropped a part of it")
        return self.buffers.pop()


class _FileRoute(Route):
    """Sends a chunk through a file in a folder that the host and the kernel share.

    The host creates the file and then uses only its descriptor, so a cell gains nothing by replacing it with a link.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._path = os.path.join(folder, f"chunk-{uuid.uuid4().hex}")
        self._file = open(self._path, "x+b")  # noqa: SIM115
        self.description = {"by": "file", "path": self._path}

    def send(self, chunk: bytes) -> str:
        self._file.seek(0)
        self._file.write(chunk)
        self._file.truncate()
        return ""

    def receive(self, text: str) -> bytes:
        # The buffer of `self._file` may still hold an earlier chunk, so read through a new file object.
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            return file.read(CHUNK_BYTES)

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)
