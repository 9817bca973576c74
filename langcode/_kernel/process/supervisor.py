"""The one owner of local processes: it starts, signals and reaps them, and kills them when the host goes.

A kernel cannot do this for itself while a cell holds the GIL, and a forked kernel is not the host's child.
The host names each process by its tag (see `tags.py`). The process that it starts or adopts under a tag is
that tag's leader, and the rest are the leader's descendants.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import time
from typing import Any

from . import libc, tags
from .link import Link, encode

_PR_SET_CHILD_SUBREAPER = 36
MEMORY_SECONDS = 0.05
_HOST_SECONDS = 0.5
_DYING_SECONDS = 0.5
"""How long the report of a leader's end waits for its descendants to go."""
_REMEMBERED_EXITS = 1024


class Supervisor:
    """Answers the host's requests on a link. A request's "op" names one of the methods, without its underscore."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._outbox = b""
        self._host = os.getppid()
        self._leaders: dict[int, int] = {}  # pid: tag
        self._memory_limits: dict[int, int] = {}  # tag: bytes
        self._over_limit: set[int] = set()
        self._causes: dict[int, str] = {}  # tag: why else it was killed
        self._unclaimed_exits: dict[int, int] = {}  # A fork can end before the host has named it.
        self._folders: dict[int, list[str]] = {}
        self._keepers: list[Any] = []
        self._descriptor_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._next_check = 0.0
        self._dying: dict[int, tuple[int | None, float]] = {}  # tag: the leader's exit code, a deadline
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Kernels would inherit an ignored one.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def leave(self) -> None:
        """In a fork of the supervisor: give up its descriptors and its handling of signals."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._wakeup)
        os.close(self._waker)
        self._link.close()

    def serve(self, until_readable: int | None = None) -> None:
        """Serve until that descriptor is readable. Raises EOFError once the host has gone."""
        while os.getppid() == self._host:  # The link alone could be held open by a fork of the host.
            descriptor = self._link.fileno()
            poller = select.poll()
            poller.register(self._wakeup, select.POLLIN)
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            if until_readable is not None:
                poller.register(until_readable, select.POLLIN)
            seconds = 0.005 if self._dying else self._idle_seconds()
            ready = dict(poller.poll(None if seconds is None else seconds * 1000))
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if ready.get(descriptor, 0) & ~select.POLLOUT:
                for request in self._link.receive():
                    self._answer(request)
            if (now := time.monotonic()) >= self._next_check:
                spent = time.process_time()
                self._check_limits()
                self._next_check = now + max(MEMORY_SECONDS / 2, 5 * (time.process_time() - spent))
            self._report_ends()
            if self._outbox:
                with contextlib.suppress(BlockingIOError):
                    sent = self._link.socket.send(self._outbox, socket.MSG_DONTWAIT)
                    self._outbox = self._outbox[sent:]
            if until_readable in ready:
                return
        raise EOFError

    def _idle_seconds(self) -> float | None:
        return MEMORY_SECONDS if self._memory_limits else _HOST_SECONDS

    def _answer(self, request: dict[str, Any]) -> None:
        reply = {"id": request.pop("id")}
        try:
            getattr(self, "_" + request.pop("op"))(**request)
        except (OSError, ValueError, IndexError, RuntimeError, subprocess.SubprocessError) as error:
            reply["error"] = str(error)
        finally:
            for descriptor in request["descriptors"]:
                os.close(descriptor)
        self._outbox += encode(reply)

    def _spawn(
        self,
        tag: int,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        descriptors: list[int],
        beside: int = 0,
    ) -> None:
        """The descriptors are the process's output and then, if it has one, its link, given as stdin."""

        def prepare() -> None:
            tags.apply(tag)
            if beside:
                libc.call("setns", os.open(f"/proc/{beside}/ns/user", os.O_RDONLY), 0)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._descriptor_limits)

        process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=descriptors[1] if descriptors[1:] else subprocess.DEVNULL,
            stdout=descriptors[0],
            stderr=descriptors[0],
            start_new_session=True,
            preexec_fn=prepare,
        )
        process.returncode = 0  # `_reap` waits for it, and Popen must not.
        self._leaders[process.pid] = tag

    def _adopt(self, tag: int, pid: int, **_: object) -> None:
        is_tagged = tags.of(pid) == tag if tags.AVAILABLE else _session_of(pid) == pid
        if is_tagged:
            self._leaders[pid] = tag
        else:
            self._dying[tag] = self._unclaimed_exits.pop(pid, None), time.monotonic() + _DYING_SECONDS

    def _limit(self, tag: int, memory_bytes: int, **_: object) -> None:
        if tag in self._leaders.values():
            self._memory_limits[tag] = memory_bytes

    def _keep_journals(self, descriptors: list[int], **_: object) -> None:
        """Start a thread that watches a session's writes, and answers on the given link."""
        from ..files.watching.keeper import Keeper  # Most sessions never need it.

        # Each session's journal takes several descriptors here. What is spawned gets the old limit back.
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._descriptor_limits[1], self._descriptor_limits[1]))
        self._keepers = [*(each for each in self._keepers if each.is_alive()), Keeper(os.dup(descriptors[0]))]
        self._keepers[-1].start()

    def finish_journals(self) -> None:
        """Wait until what was provisional, such as a preview's writes, has been undone."""
        for keeper in self._keepers:
            keeper.hang_up()
        for keeper in self._keepers:
            keeper.join()

    def _remove_afterwards(self, tag: int, folders: list[str], **_: object) -> None:
        self._folders[tag] = folders

    def _remove_folders(self, tag: int) -> None:
        for folder in self._folders.pop(tag, ()):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _signal(self, tag: int, number: int, **_: object) -> None:
        for pid in [pid for pid, its_tag in self._leaders.items() if its_tag == tag]:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)
        if number == signal.SIGCONT:  # A wrapper may have put its program in another group.
            tags.kill({tag}, number)

    def _kill(self, tag: int, **_: object) -> None:
        self._signal(tag, signal.SIGKILL)
        if tag not in self._leaders.values():  # Otherwise the rest go when the leader is reaped.
            self._dying.setdefault(tag, (None, time.monotonic() + _DYING_SECONDS))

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
                self._dying[self._leaders.pop(pid)] = code, time.monotonic() + _DYING_SECONDS
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            else:
                self._unclaimed_exits[pid] = code
                if len(self._unclaimed_exits) > _REMEMBERED_EXITS:
                    del self._unclaimed_exits[next(iter(self._unclaimed_exits))]

    def _report_ends(self) -> None:
        """Report an end once no process has that tag. One of them may fork while it is being killed."""
        left = tags.kill(set(self._dying)) if self._dying else set()
        for tag, (code, deadline) in list(self._dying.items()):
            if tag not in left or time.monotonic() > deadline:
                why = {"over_limit": tag in self._over_limit, "cause": self._causes.pop(tag, None)}
                self._outbox += encode({"ended": tag, "code": code, **why})
                self._over_limit.discard(tag)
                self._remove_folders(tag)
                del self._dying[tag]
                self._memory_limits.pop(tag, None)

    def _pids_by_tag(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        for pid in tags.all_pids():
            tag = tags.of(pid) if tags.AVAILABLE else self._leaders.get(_session_of(pid))
            found.setdefault(tag, []).append(pid)
        return found

    def _check_limits(self) -> None:
        found = self._pids_by_tag() if self._memory_limits else {}
        for tag, limit in self._memory_limits.items():
            pids = found.get(tag, [])
            if sum(map(resident_bytes, pids)) <= limit:
                continue
            # Forked workers share their parent's pages. Telling those apart is slow, so it is left until now.
            used = (resident_bytes(p) if p in self._leaders else mapped_bytes(p, "Private_") for p in pids)
            if sum(used) > limit:
                self._over_limit.add(tag)
                self._kill(tag)

    def kill_everything(self) -> None:
        """Orphans come to a subreaper, so killing its children until it has none reaches every descendant."""
        deadline = time.monotonic() + 2
        me = str(os.getpid()).encode()
        for tag in list(self._leaders.values()):
            self._kill(tag)
        while self._reap() and time.monotonic() < deadline:
            for pid in tags.all_pids():
                if tags.status_of(pid)[1] == me:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)
        for tag in list(self._folders):
            self._remove_folders(tag)


def _session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def resident_bytes(pid: int) -> int:
    """Return a process's resident memory, shared pages included. This is quick."""
    fields = tags.status_of(pid)
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if len(fields) > 21 else 0


def mapped_bytes(pid: int, prefix: str) -> int:
    """Return the sum of the figures in /proc/PID/smaps whose names start with `prefix`. This is slow."""
    for name in ("smaps_rollup", "smaps"):  # gVisor has only the second.
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(prefix))
    return resident_bytes(pid)


def main(folder_to_remove: str) -> None:
    """Be the host's supervisor. The link is standard input."""
    tags.apply(None)  # A host may itself run in a kernel, and this process must outlive it to clean up.
    libc.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    link = Link(0)
    supervisor = Supervisor(link)
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            link.send({"id": 0})
            supervisor.serve()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        supervisor.kill_everything()
        supervisor.finish_journals()
        shutil.rmtree(folder_to_remove, ignore_errors=True)
