"""The one owner of local processes: it starts, signals and reaps them, and kills them when the host goes.

A kernel cannot do this for itself while a cell holds the GIL, and a forked kernel is not the host's child.
Each process that the host asks about is known by its brand.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import time
from typing import Any

from . import brands
from .link import Link, encode

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_MEMORY_SECONDS = 0.05
_HOST_SECONDS = 0.5
_BURIAL_SECONDS = 0.5
_REMEMBERED_EXITS = 1024


class Supervisor:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._outbox = b""
        self._leaders: dict[int, int] = {}  # pid: brand
        self._memory_limits: dict[int, int] = {}  # brand: bytes
        self._over_limit: set[int] = set()
        self._unclaimed_exits: dict[int, int] = {}  # A fork can end before the host has named it.
        self._next_memory_check = 0.0
        self._dying: dict[int, tuple[int | None, float]] = {}  # brand: the leader's exit code, a deadline

    def serve(self, wakeup: int) -> None:
        host = os.getppid()
        while os.getppid() == host:  # The link alone could be held open by a fork of the host.
            timeout = 0.005 if self._dying else _MEMORY_SECONDS if self._memory_limits else _HOST_SECONDS
            descriptor = self._link.fileno()
            poller = select.poll()
            poller.register(wakeup, select.POLLIN)
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            ready = dict(poller.poll(timeout * 1000))
            if wakeup in ready:
                os.read(wakeup, 4096)
                self._reap()
            if ready.get(descriptor, 0) & ~select.POLLOUT:
                for request in self._link.receive():
                    self._answer(request)
            self._check_memory()
            self._bury()
            if self._outbox:
                with contextlib.suppress(BlockingIOError):
                    sent = self._link.socket.send(self._outbox, socket.MSG_DONTWAIT)
                    self._outbox = self._outbox[sent:]

    def _answer(self, request: dict[str, Any]) -> None:
        reply = {"id": request.pop("id")}
        try:
            getattr(self, "_" + request.pop("op"))(**request)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            reply["error"] = str(error)
        finally:
            for descriptor in request["descriptors"]:
                os.close(descriptor)
        self._outbox += encode(reply)

    def _spawn(
        self, brand: int, argv: list[str], env: dict[str, str], cwd: str, descriptors: list[int]
    ) -> None:
        """The descriptors are the process's output and then, if it has one, its link, given as stdin."""
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=descriptors[1] if descriptors[1:] else subprocess.DEVNULL,
            stdout=descriptors[0],
            stderr=descriptors[0],
            start_new_session=True,
            preexec_fn=lambda: brands.wear(brand),
        )
        process.returncode = 0  # `_reap` waits for it, and Popen must not.
        self._leaders[process.pid] = brand

    def _adopt(self, brand: int, pid: int, **_: object) -> None:
        if brands.brand_of(pid) == brand:
            self._leaders[pid] = brand
        else:
            self._dying[brand] = self._unclaimed_exits.pop(pid, None), time.monotonic() + _BURIAL_SECONDS

    def _limit(self, brand: int, memory_bytes: int, **_: object) -> None:
        if brand in self._leaders.values():
            self._memory_limits[brand] = memory_bytes

    def _interrupt(self, brand: int, **_: object) -> None:
        self._signal_group(brand, signal.SIGINT)

    def _kill(self, brand: int, **_: object) -> None:
        self._signal_group(brand, signal.SIGKILL)
        if brand not in self._leaders.values():  # Otherwise the rest go when the leader is reaped.
            self._dying.setdefault(brand, (None, time.monotonic() + _BURIAL_SECONDS))

    def _signal_group(self, brand: int, number: int) -> None:
        for pid in [pid for pid, worn in self._leaders.items() if worn == brand]:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            code = os.waitstatus_to_exitcode(status)
            if pid in self._leaders:
                self._dying[self._leaders.pop(pid)] = code, time.monotonic() + _BURIAL_SECONDS
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            else:
                self._unclaimed_exits[pid] = code
                if len(self._unclaimed_exits) > _REMEMBERED_EXITS:
                    del self._unclaimed_exits[next(iter(self._unclaimed_exits))]

    def _bury(self) -> None:
        """Report an end once nothing of that brand is left. A bearer may fork while it is being killed."""
        for brand, (code, deadline) in list(self._dying.items()):
            if not brands.kill(brand) or time.monotonic() > deadline:
                self._outbox += encode(
                    {"ended": brand, "code": code, "over_limit": brand in self._over_limit}
                )
                del self._dying[brand]
                self._memory_limits.pop(brand, None)
                self._over_limit.discard(brand)

    def _check_memory(self) -> None:
        if not self._memory_limits or time.monotonic() < self._next_memory_check:
            return
        self._next_memory_check = time.monotonic() + _MEMORY_SECONDS / 2
        families: dict[int | None, list[int]] = {}
        for pid in brands.all_pids():
            families.setdefault(brands.brand_of(pid), []).append(pid)
        for brand, limit in self._memory_limits.items():
            pids = families.get(brand, [])
            if sum(map(_resident_bytes, pids)) <= limit:
                continue
            # Forked workers share their parent's pages. Telling those apart is slow, so it is left until now.
            if sum(_resident_bytes(p) if p in self._leaders else _private_bytes(p) for p in pids) > limit:
                self._over_limit.add(brand)
                self._kill(brand)

    def kill_everything(self) -> None:
        """Orphans come to a subreaper, so killing its children until it has none reaches every descendant."""
        deadline = time.monotonic() + 2
        me = str(os.getpid()).encode()
        for brand in list(self._leaders.values()):
            self._kill(brand)
        while self._reap() and time.monotonic() < deadline:
            for pid in brands.all_pids():
                if brands.status_of(pid)[1] == me:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)


def _resident_bytes(pid: int) -> int:
    fields = brands.status_of(pid)
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if len(fields) > 21 else 0


def _private_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_"))
    except OSError:
        return 0


def main(folder_to_remove: str = "") -> None:
    brands.wear(None)  # A host may itself run in a kernel, and this process must outlive it to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Kernels would inherit an ignored one.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if brands.SUPPORTED:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if os.getpid() == 1:  # A sandbox's first process, which its cells can now neither signal nor trace.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    link = Link(0)
    supervisor = Supervisor(link)
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            link.send({"id": 0})
            supervisor.serve(wakeup)
    finally:
        supervisor.kill_everything()
        if folder_to_remove:
            shutil.rmtree(folder_to_remove, ignore_errors=True)
