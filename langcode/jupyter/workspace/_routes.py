"""The ways for a chunk of bytes to go with a request or its answer. The plainest is several times slower."""

from __future__ import annotations

import base64
import contextlib
import os
import uuid

from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.kernel.workspace.wire import CHUNK_BYTES, Refusal


class Route:
    """In base64, inside the JSON. This works with any kernel."""

    def __init__(self) -> None:
        self.description = {"by": "text"}
        self.buffers: list[bytes] = []

    def load(self, chunk: bytes) -> str:
        """Gives the text that goes in the request."""
        return base64.b64encode(chunk).decode()

    def unload(self, text: str) -> bytes:
        return base64.b64decode(text)

    def close(self) -> None:
        pass


class _BufferRoute(Route):
    """As a Jupyter message's binary buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.description = {"by": "buffer"}

    def load(self, chunk: bytes) -> str:
        self.buffers[:] = [chunk]
        return ""

    def unload(self, text: str) -> bytes:
        if not self.buffers:
            raise Refusal("the server dropped a part of it")
        return self.buffers.pop()


class _FileRoute(Route):
    """Through a file that the host makes. It uses only the descriptor, so a link in the file's place is harmless."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._path = os.path.join(folder, f"chunk-{uuid.uuid4().hex}")
        self._file = open(self._path, "x+b")  # noqa: SIM115
        self.description = {"by": "file", "path": self._path}

    def load(self, chunk: bytes) -> str:
        self._file.seek(0)
        self._file.write(chunk)
        self._file.truncate()
        return ""

    def unload(self, text: str) -> bytes:
        with open(
            self._file.fileno(), "rb", closefd=False
        ) as unbuffered:  # The kernel wrote past our buffer.
            unbuffered.seek(0)
            return unbuffered.read(CHUNK_BYTES)

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def route_to(kernel: Kernel) -> Route:
    if kernel.shared_folder is not None:
        with contextlib.suppress(OSError):  # The disk is full, say.
            return _FileRoute(kernel.shared_folder)
    # Buffers come back on iopub, which would also send them to the browser of a notebook's owner.
    return _BufferRoute() if kernel.carries_buffers and kernel.is_ours else Route()
