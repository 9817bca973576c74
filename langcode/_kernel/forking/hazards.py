"""Open files and shared memory that a fork would break, or would damage by sharing them with the original."""

from __future__ import annotations

import contextlib
import select
import stat
from collections.abc import Iterator
from typing import NamedTuple

from . import descriptors
from .descriptors import OpenDescriptor
from .memory import Memory


class FoundHazard(NamedTuple):
    """The kernel's side of `langcode.errors.Hazard`."""

    kind: str
    description: str


def in_files(files: list[OpenDescriptor], logs: set[int]) -> Iterator[FoundHazard]:
    """Yield the hazards among open files. `logs` are the descriptors that several processes can append to."""
    pipes = descriptors.inner_pipes(files)
    for file in files:
        if file.is_on_disk:
            if file.is_writable and file.descriptor not in logs:
                yield FoundHazard("file", f"the file {file.target} is open for writing")
            elif file.locked:
                yield FoundHazard("file", f"the file {file.target} is locked")
        elif stat.S_ISSOCK(file.mode):
            yield FoundHazard("connection", f"{_describe_socket(file.descriptor)} is open")
        elif not stat.S_ISFIFO(file.mode):
            yield FoundHazard(
                "device", f"{file.target} is open" + (" (CUDA)" if "nvidia" in file.target else "")
            )
        elif not any(file in pipe for pipe in pipes):
            yield FoundHazard("connection", f"{file.target} is open")
        elif not file.is_writable:
            poller = select.poll()
            poller.register(file.descriptor, select.POLLIN)
            if poller.poll(0):
                yield FoundHazard("connection", f"{file.target} holds unread data")


def in_memory(memory: Memory) -> Iterator[FoundHazard]:
    """Yield the mappings that the original and a fork would both write."""
    for mapping in memory.shared:
        if not mapping.is_semaphore:
            yield FoundHazard("file", f"{mapping.path or 'shared memory'} is mapped for writing")


def _describe_socket(descriptor: int) -> str:
    with contextlib.suppress(OSError), descriptors.as_socket(descriptor) as view:
        with contextlib.suppress(OSError):
            return f"a connection to {view.getpeername() or 'another local socket'}"
        return f"a socket on {view.getsockname()}"
    return "a socket"
