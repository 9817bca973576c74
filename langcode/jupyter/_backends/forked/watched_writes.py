"""The host's side of watching a session's file writes. `_kernel/files/watching/` is the supervisor's side.

A kernel loads a seccomp filter that pauses each system call that may write. Loading it gives the kernel a
*listener*, a descriptor on which the paused calls are reported. The host passes the listener to a thread of the
supervisor, which records the file's old contents in a journal and then lets the call continue.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from langcode._kernel.process.supervisor import Supervisor
from langcode._support.loops import call_user, core
from langcode._support.telemetry import log
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.forks import ForkedKernel
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.seccomp import WriteFilter, compile_write_filter
from langcode.jupyter._backends.forked.supervisor import host_supervisor
from langcode.jupyter._backends.interface import Kernel


class SupervisorWatching:
    """The `Watching` of one backend.

    The supervisor's thread is started at first use, and again if the supervisor has had to be replaced.
    """

    def __init__(self) -> None:
        self.on_note: dict[str, Callable[[str], None]] = {}
        self._link: HostLink | None = None
        self._answers: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._ids = itertools.count()
        self._watched: weakref.WeakKeyDictionary[Kernel, dict[str, Any] | None] = weakref.WeakKeyDictionary()

    async def watch(self, kernel: Kernel) -> dict[str, Any] | None:
        if kernel not in self._watched:
            self._watched[kernel] = await self._watch(kernel) if isinstance(kernel, ForkedKernel) else None
        return self._watched[kernel]

    async def _watch(self, kernel: ForkedKernel) -> dict[str, Any] | None:
        if compile_write_filter.cache_info().currsize:
            rules = compile_write_filter()
        else:  # The first call is slow, so it is made in a thread.
            rules = await call_user(compile_write_filter)
        if rules is None:
            return None
        # The probe's value is the kernel's process id, or None if the supervisor would be unable to watch it.
        tag = kernel.process.tag
        probe = await self.ask("", {}, "probe", {"tag": tag})
        answer = {}
        if "value" in probe:
            if probe["value"] is None:
                return None
            # This must not be cancelled: with the filter loaded, writes fail unless the supervisor has the listener.
            answer = await asyncio.shield(core.spawn(self._load_filter(kernel, rules)))
        if "is_new" in answer:
            return {"tag": tag, "pid": probe["value"], "is_new": bool(answer["is_new"])}
        if "error" not in answer:
            await kernel.close()
            raise KernelError("The kernel ended, or stopped answering, before its writes could be watched.")
        log.info(
            "A kernel's writes cannot be watched, so its working folder is scanned for changes instead: %s",
            answer["error"],
        )
        return None

    async def _load_filter(self, kernel: ForkedKernel, rules: WriteFilter) -> dict[str, Any]:
        """Have the kernel load the filter, and pass its listener to the supervisor.

        Returns the answer of `ForkedKernel.load_filter`, or an empty one if the supervisor did not take the listener.
        """
        answer = await kernel.load_filter(rules.instructions, rules.seccomp_call)
        try:
            if answer.get("is_new"):
                reply = await self.ask("", {}, "listen", {"names": rules.names}, answer["descriptors"])
                return {} if "error" in reply else answer
        finally:
            for descriptor in answer.get("descriptors", ()):
                os.close(descriptor)
        return answer

    async def ask(
        self,
        folder: str,
        header: dict[str, Any],
        op: str,
        arguments: dict[str, Any],
        descriptors: Sequence[int] = (),
    ) -> dict[str, Any]:
        for _ in range(2):  # The second try is for a supervisor that was killed just before the first.
            if self._link is None or not self._link.is_open:
                await self._connect()
            assert self._link is not None
            link, number = self._link, next(self._ids)
            answer = self._answers[number] = asyncio.Future[dict[str, Any]]()
            link.send(
                {"id": number, "folder": folder, "header": header, "op": op, "arguments": arguments},
                descriptors,
            )
            reply = await asyncio.shield(answer)
            if "is_lost" not in reply:
                break
        return reply

    def send(self, folder: str, header: dict[str, Any], op: str) -> None:
        if self._link is not None and self._link.is_open:
            self._link.send({"id": None, "folder": folder, "header": header, "op": op, "arguments": {}})

    async def _connect(self) -> None:
        supervisor = await host_supervisor()
        if self._link is None or not self._link.is_open:  # Another task may have connected meanwhile.
            link = self._link = HostLink()
            link.on_message = self._on_message
            supervisor.ask(Supervisor.keep_journals, descriptors=[link.far_end])
            link.close_far_end()

    def _on_message(self, message: dict[str, Any] | None) -> None:
        if message is None:
            while self._answers:
                self._answers.popitem()[1].set_result({"error": "the supervisor has ended", "is_lost": True})
        elif "note" in message:
            if message["folder"] in self.on_note:
                self.on_note[message["folder"]](message["note"])
        elif message["id"] in self._answers:
            self._answers.pop(message["id"]).set_result(message)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
