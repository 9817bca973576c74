"""The host's side of the supervisor's thread that watches a session's writes (`kernel/files/watching/`)."""

from __future__ import annotations

import asyncio
import errno
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langcode._support.log import log
from langcode._support.loops import call_user, core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.forks import ForkedKernel
from langcode.jupyter._backends.forked.host import host_templates
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.interface import Kernel

_NEWER_CALLS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}
"""An old libseccomp does not know these. They have one number on every architecture."""


class _Filter(NamedTuple):
    instructions: bytes
    names: dict[int, str]
    seccomp: int
    """The number of the call that loads it."""


@functools.cache
def _compile_filter() -> _Filter | None:
    """None if libseccomp is missing, or is older than 2.5."""
    from langcode._kernel.files.watching import calls

    try:
        import pyseccomp as seccomp

        rules, names = seccomp.SyscallFilter(seccomp.ALLOW), {}
        rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.ALLOW)
        for name, form in calls.FORMS.items():
            number = _NEWER_CALLS.get(name) or seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
            if number < 0:  # This architecture has only the newer form.
                continue
            names[number] = name
            if name in ("open", "openat"):
                for flag in calls.WRITE_FLAGS:
                    rules.add_rule(
                        seccomp.NOTIFY, number, seccomp.Arg(form.flags, seccomp.MASKED_EQ, flag, flag)
                    )
            else:
                rules.add_rule(seccomp.NOTIFY, number)
        # io_uring would go round the filter. Libraries fall back on plain calls when it seems not to exist.
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "io_uring_setup")
        with tempfile.TemporaryFile() as file:
            rules.export_bpf(file)
            file.seek(0)
            return _Filter(file.read(), names, seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp"))
    except (ImportError, RuntimeError, OSError) as error:
        log.info("Writes cannot be watched without libseccomp 2.5, so folders are scanned: %s", error)
        return None


class SupervisorWatching:
    """A `Watching` for one backend. The thread starts at first use, and again in a new supervisor."""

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
        rules = (
            _compile_filter() if _compile_filter.cache_info().currsize else await call_user(_compile_filter)
        )
        tag = kernel.process.tag
        if rules is None or (probe := await self.ask("", {}, "probe", {"tag": tag})).get("value", 0) is None:
            return None
        # Once the kernel has the filter, its writes fail unless the listener gets to the supervisor.
        answer = await asyncio.shield(core.spawn(self._load(kernel, rules))) if "value" in probe else {}
        if "is_new" in answer:
            return {"tag": tag, "pid": probe["value"], "is_new": bool(answer["is_new"])}
        if "error" not in answer:
            await kernel.close()
            raise KernelError("The kernel ended, or stopped answering, before its writes could be watched.")
        log.info("A kernel's writes cannot be watched, so its folder is scanned: %s", answer["error"])
        return None

    async def _load(self, kernel: ForkedKernel, rules: _Filter) -> dict[str, Any]:
        answer = await kernel.load_filter(rules.instructions, rules.seccomp)
        try:
            if answer.get("is_new"):
                heard = await self.ask("", {}, "listen", {"names": rules.names}, answer["descriptors"])
                return {} if "error" in heard else answer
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
        for _ in range(2):  # The supervisor may have been killed a moment ago.
            if self._link is None or not self._link.is_open:
                await self._connect()
            assert self._link is not None
            link, number = self._link, next(self._ids)
            answer = self._answers[number] = asyncio.Future[dict[str, Any]]()
            link.send(
                {"id": number, "folder": folder, "header": header, "op": op, "arguments": arguments},
                descriptors,
            )
            if "is_lost" not in (found := await asyncio.shield(answer)):
                break
        return found

    def send(self, folder: str, header: dict[str, Any], op: str) -> None:
        if self._link is not None and self._link.is_open:
            self._link.send({"id": None, "folder": folder, "header": header, "op": op, "arguments": {}})

    async def _connect(self) -> None:
        supervisor = (await host_templates()).supervisor
        if self._link is None or not self._link.is_open:
            link = self._link = HostLink()
            link.on_message = self._on_message
            supervisor.ask({"op": "keep_journals"}, [link.far_end])
            link.close_far_end()

    def _on_message(self, message: dict[str, Any] | None) -> None:
        if message is None:
            while self._answers:
                self._answers.popitem()[1].set_result({"error": "the supervisor has gone", "is_lost": True})
        elif "note" in message:
            if message["folder"] in self.on_note:
                self.on_note[message["folder"]](message["note"])
        elif message["id"] in self._answers:
            self._answers.pop(message["id"]).set_result(message)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
