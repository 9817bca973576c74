"""A sandbox's first process: it confines itself, reports to the host, and then supervises the rest."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import Any

from ..process import tags
from ..process.link import Link
from ..process.supervisor import MEMORY_SECONDS, Supervisor, mapped_bytes, resident_bytes
from . import confining

_BACKLOG = 1024


class SandboxSupervisor(Supervisor):
    """As process 1, it gets no signal from the sandbox that it has no handler for. All of them end with it."""

    def __init__(self, link: Link, total_memory_bytes: int | None) -> None:
        super().__init__(link)
        self._total_memory_bytes = total_memory_bytes

    def leave(self) -> None:
        super().leave()
        confining.set_readable(True)

    def _idle_seconds(self) -> float | None:
        return MEMORY_SECONDS if self._memory_limits or self._total_memory_bytes else None

    def _check_limits(self) -> None:
        super()._check_limits()
        limit = self._total_memory_bytes
        if not limit or self._causes or sum(map(resident_bytes, tags.all_pids())) <= limit:
            return
        found = {tag: [pid for pid in pids if pid != 1] for tag, pids in self._pids_by_tag().items()}
        used = {tag: sum(mapped_bytes(pid, "Pss:") for pid in pids) for tag, pids in found.items()}
        if sum(used.values()) > limit:
            largest = max(used, key=used.__getitem__)
            if largest is not None and largest in self._leaders.values():
                self._causes[largest] = (
                    f"The kernel was killed as the largest in a sandbox that used more than {limit / 2**20:,.0f} "
                    "MiB of memory (Limits.total_memory_bytes)"
                )
            for pid in found[largest]:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)


def start(link: Link, settings: dict[str, Any], pid: int = 0) -> SandboxSupervisor:
    """Confine this process and report to the host. If any step fails, tell the host and exit.

    The descriptors in `settings` are those of the cgroups to join.
    """
    try:
        confining.confine(settings, settings["descriptors"])
        opened = [socket.create_server(tuple(each), backlog=_BACKLOG).detach() for each in settings["listen"]]
        if settings["share"]:
            opened.append(os.open(settings["share"], os.O_PATH))
        supervisor = SandboxSupervisor(link, settings["total_memory_bytes"])
        link.send({"pid": pid}, opened)
        for descriptor in opened:
            os.close(descriptor)
    except BaseException as error:
        try:
            link.send({"error": str(error)})
        finally:
            os._exit(1)
    return supervisor


def main() -> None:
    """Be the supervisor of a sandbox that bubblewrap has launched. The link is standard input."""
    link = Link(0)
    with contextlib.suppress(EOFError, ConnectionError):
        start(link, link.receive_one()).serve()
