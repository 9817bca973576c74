"""The supervisor: the process that starts, signals and reaps local kernels, and kills them when the host ends.

This job needs a process of its own. A kernel cannot end itself while a cell holds the GIL, a killed host cannot
clean up, and a forked kernel is not the host's child, so the host could not learn its exit code.

The host names each process by its tag (see `tags.py`). The process that was spawned or adopted under a tag is that
tag's *leader*. The other processes with the tag are the leader's descendants, and are killed when the leader ends.

The host has one supervisor (`main`). Each sandbox has another as its first process (`confinement/confining.py`),
since the processes in a sandbox have their own ids. Other systems: see `jupyter/_backends/portable/supervising.py`.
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

from ..confinement import mounting
from . import libc, tags
from .link import Link, encode

_PR_SET_CHILD_SUBREAPER = 36
_MEMORY_CHECK_SECONDS = 0.05
_HOST_CHECK_SECONDS = 0.5
_DYING_CHECK_SECONDS = 0.005
_DYING_SECONDS = 0.5
"""After a leader has ended, its descendants get this long to go before the end is reported anyway."""
_REMEMBERED_EXITS = 1024


class Supervisor:
    """Serves the host's requests. Each request calls one of the methods from `spawn` to `keep_journals`.

    Args:
        link: The link to the host.
        total_memory_bytes: In a sandbox, the limit on the memory of all its processes together.
    """

    def __init__(self, link: Link, total_memory_bytes: int | None = None) -> None:
        self._link = link
        self._total_memory_bytes = total_memory_bytes
        self._outbox = b""
        """Messages for the host that are not sent yet. The supervisor never blocks on a host that is not reading."""
        self._host_pid = os.getppid()
        """This is 0 in a sandbox, whose processes cannot see the host."""
        self._leaders: dict[int, int] = {}
        """The tag of each living leader, by process id."""
        self._memory_limits: dict[int, int] = {}
        """Limits in bytes, by tag."""
        self._over_limit: set[int] = set()
        """The tags that were killed for exceeding their own memory limit."""
        self._causes: dict[int, str] = {}
        """For each tag that was killed for another reason, a sentence that gives the reason."""
        self._unclaimed_exits: dict[int, int] = {}
        """Exit codes of children that were not leaders, by process id. A fork can end before it is adopted."""
        self._dying: dict[int, tuple[int | None, float]] = {}
        """For each tag whose end is yet to be reported: the leader's exit code, and the deadline for the report."""
        self._folders_to_remove: dict[int, list[str]] = {}
        self._journal_threads: list[Any] = []
        self._original_descriptor_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._next_memory_check = 0.0
        self._signal_reader, self._signal_writer = os.pipe()
        os.set_blocking(self._signal_writer, False)
        signal.signal(
            signal.SIGINT, signal.SIG_DFL
        )  # If the host ignores SIGINT, kernels must not inherit that.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler is written to the pipe.
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)

    def leave(self) -> None:
        """Undo the supervisor's set-up, in a fork of a sandbox's supervisor that is to become a kernel."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._signal_reader)
        os.close(self._signal_writer)
        self._link.close()
        libc.set_inspectable(True)

    def serve(self, until_readable: int | None = None) -> None:
        """Serve the host until the descriptor `until_readable` is readable. Raises EOFError once the host has gone."""
        # The parent is checked too, since a fork of the host could keep the link open after the host has ended.
        while os.getppid() == self._host_pid:
            descriptor = self._link.fileno()
            poller = select.poll()
            poller.register(self._signal_reader, select.POLLIN)
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            if until_readable is not None:
                poller.register(until_readable, select.POLLIN)
            seconds = self._seconds_to_sleep()
            ready = dict(poller.poll(None if seconds is None else seconds * 1000))
            if self._signal_reader in ready:
                os.read(self._signal_reader, 4096)
                self._reap()
            if ready.get(descriptor, 0) & ~select.POLLOUT:
                for request in self._link.receive():
                    self._answer(request)
            if (now := time.monotonic()) >= self._next_memory_check:
                began = time.process_time()
                self._check_memory_limits()
                self._check_total_memory()
                # With many processes the checks are slow. They may take at most a fifth of a core.
                pause = max(_MEMORY_CHECK_SECONDS / 2, 5 * (time.process_time() - began))
                self._next_memory_check = now + pause
            self._report_ends()
            if self._outbox:
                with contextlib.suppress(BlockingIOError):
                    sent = self._link.socket.send(self._outbox, socket.MSG_DONTWAIT)
                    self._outbox = self._outbox[sent:]
            if until_readable in ready:
                return
        raise EOFError

    def _seconds_to_sleep(self) -> float | None:
        if self._dying:
            return _DYING_CHECK_SECONDS
        if self._memory_limits or self._total_memory_bytes:
            return _MEMORY_CHECK_SECONDS
        # A sandbox need not look for the host, since the host's supervisor kills the whole sandbox.
        return _HOST_CHECK_SECONDS if self._host_pid else None

    def _answer(self, request: dict[str, Any]) -> None:
        reply, kwargs = {"id": request["id"]}, request["kwargs"]
        if (
            "descriptors" in kwargs
        ):  # Those are the host's numbers. The link has brought this process's copies.
            kwargs["descriptors"] = request["descriptors"]
        try:
            getattr(self, request["op"])(*request["args"], **kwargs)
        except (OSError, ValueError, IndexError, RuntimeError, subprocess.SubprocessError) as error:
            reply["error"] = str(error)
        finally:
            for descriptor in request["descriptors"]:
                os.close(descriptor)
        self._outbox += encode(reply)

    # The host's requests

    def spawn(
        self,
        tag: int,
        *,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        descriptors: list[int],
        namespace_of: int | None = None,
    ) -> None:
        """Start a program as the leader of `tag`.

        The first descriptor becomes its standard output and error, and the second, if any, its standard input.
        With `namespace_of`, the program runs in the user namespace of the process with that id.
        """

        def prepare() -> None:
            tags.apply(tag)
            if namespace_of:
                libc.call("setns", os.open(f"/proc/{namespace_of}/ns/user", os.O_RDONLY), 0)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._original_descriptor_limits)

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
        process.returncode = (
            0  # This stops `Popen` from waiting for the process, which is the job of `_reap`.
        )
        self._leaders[process.pid] = tag

    def adopt(self, tag: int, pid: int) -> None:
        """Make a fork the leader of `tag`. If no such process has the tag, it is reported as having ended."""
        is_tagged = tags.of(pid) == tag if tags.AVAILABLE else _session_of(pid) == pid
        if is_tagged:
            self._leaders[pid] = tag
        else:
            self._dying[tag] = self._unclaimed_exits.pop(pid, None), time.monotonic() + _DYING_SECONDS

    def limit_memory(self, tag: int, memory_bytes: int) -> None:
        """Kill the tag's processes if their resident memory ever adds up to more than this."""
        if tag in self._leaders.values():
            self._memory_limits[tag] = memory_bytes

    def remove_afterwards(self, tag: int, folders: list[str]) -> None:
        """Remove these cgroups once the tag's processes have ended."""
        self._folders_to_remove[tag] = folders

    def mount_in_sandbox(self, tag: int, *, paths: dict[str, bool], descriptors: list[int]) -> None:
        """Show paths in the sandbox whose first process leads `tag`. The one descriptor is a link for the outcome."""
        for pid in [pid for pid, its_tag in self._leaders.items() if its_tag == tag]:
            mounting.start(tag, pid, paths, descriptors[0])

    def send_signal(self, tag: int, number: int) -> None:
        """Send a signal to the process group of the tag's leader."""
        for pid in [pid for pid, its_tag in self._leaders.items() if its_tag == tag]:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)
        if number == signal.SIGCONT:  # A wrapper such as bubblewrap puts the real program in another group.
            tags.kill({tag}, number)

    def kill(self, tag: int) -> None:
        """Kill every process with this tag, and report when they have gone."""
        self.send_signal(tag, signal.SIGKILL)
        if tag not in self._leaders.values():  # If there is a leader, `_reap` takes this step.
            self._dying.setdefault(tag, (None, time.monotonic() + _DYING_SECONDS))

    def keep_journals(self, *, descriptors: list[int]) -> None:
        """Start a thread that records a session's file writes. The one descriptor is its link to the host."""
        from ..files.watching.journal_thread import JournalThread  # Most sessions never need it.

        # Each journal holds several descriptors here, so the limit is raised. `spawn` puts the old limit back.
        hard_limit = self._original_descriptor_limits[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        thread = JournalThread(os.dup(descriptors[0]))
        thread.start()
        self._journal_threads = [*(each for each in self._journal_threads if each.is_alive()), thread]

    # Noticing and reporting that processes have ended

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any children are left."""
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
        """Kill the descendants of leaders that have ended, and tell the host of each tag that has no process left.

        This runs on every turn of the loop, since a descendant may fork while it is being killed.
        """
        still_alive = tags.kill(set(self._dying)) if self._dying and self._may_have_survivors() else set()
        for tag, (code, deadline) in list(self._dying.items()):
            if tag not in still_alive or time.monotonic() > deadline:
                why = {"over_limit": tag in self._over_limit, "cause": self._causes.pop(tag, None)}
                self._outbox += encode({"ended": tag, "code": code, **why})
                self._over_limit.discard(tag)
                self._remove_folders(tag)
                del self._dying[tag]
                self._memory_limits.pop(tag, None)

    def _may_have_survivors(self) -> bool:
        """Whether a process may be left of the tags that are dying. This saves a search of every process.

        When a leader ends, its children become the supervisor's. So if every child is known to have another tag,
        the leader has left no descendants.
        """
        if any(code is None for code, _ in self._dying.values()):  # That tag had no leader.
            return True
        try:
            with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
                others = set(map(int, file.readall().split())) - self._leaders.keys()
        except OSError:  # Not every Linux has this file.
            return True
        return any(tag is None or tag in self._dying for tag in map(tags.of, others))

    def _remove_folders(self, tag: int) -> None:
        for folder in self._folders_to_remove.pop(tag, ()):
            from ..confinement import cgroups  # Most sessions never need it.

            cgroups.remove(folder)

    # Memory limits

    def _pids_by_tag(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        for pid in tags.all_pids():
            tag = tags.of(pid) if tags.AVAILABLE else self._leaders.get(_session_of(pid))
            found.setdefault(tag, []).append(pid)
        return found

    def _check_memory_limits(self) -> None:
        """Kill each tag whose processes together exceed that tag's limit."""
        found = self._pids_by_tag() if self._memory_limits else {}
        for tag, limit in self._memory_limits.items():
            pids = found.get(tag, [])
            if sum(map(_resident_bytes, pids)) <= limit:
                continue
            # Forked workers share pages with their parent, so that sum counts some pages many times. Count only
            # the private pages of the descendants. This is left until now because it is slow.
            used = (_resident_bytes(p) if p in self._leaders else _mapped_bytes(p, "Private_") for p in pids)
            if sum(used) > limit:
                self._over_limit.add(tag)
                self.kill(tag)

    def _check_total_memory(self) -> None:
        """If the sandbox exceeds its total limit, kill the tag that uses the most memory."""
        limit = self._total_memory_bytes
        is_killing = bool(self._causes)  # The memory of the last victim may not have been freed yet.
        if not limit or is_killing or sum(map(_resident_bytes, tags.all_pids())) <= limit:
            return
        me = os.getpid()
        found = {tag: [pid for pid in pids if pid != me] for tag, pids in self._pids_by_tag().items()}
        # "Pss" divides each shared page among the processes that share it.
        used = {tag: sum(_mapped_bytes(pid, "Pss:") for pid in pids) for tag, pids in found.items()}
        if sum(used.values()) > limit:
            largest = max(used, key=used.__getitem__)
            if largest is not None and largest in self._leaders.values():
                self._causes[largest] = (
                    f"The kernel was killed because its sandbox used more than {limit / 2**20:,.0f} MiB of memory "
                    "(Limits.total_memory_bytes), and it was the largest kernel there"
                )
            for pid in found[largest]:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    # When the host has gone

    def kill_everything(self) -> None:
        """Kill every descendant of the supervisor.

        The supervisor is a subreaper, so each orphan becomes its child. Killing its children until it has none
        therefore reaches them all, even those that have changed their tag.
        """
        deadline = time.monotonic() + 2
        me = str(os.getpid()).encode()
        for tag in list(self._leaders.values()):
            self.kill(tag)
        while self._reap() and time.monotonic() < deadline:
            for pid in tags.all_pids():
                if tags.status_of(pid)[1] == me:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)
        for tag in list(self._folders_to_remove):
            self._remove_folders(tag)

    def finish_journals(self) -> None:
        """Wait until the journals' threads have undone the writes that were not to be kept, such as a preview's."""
        for thread in self._journal_threads:
            thread.hang_up()
        for thread in self._journal_threads:
            thread.join()


def _session_of(pid: int) -> int:
    """Return the id of the process's POSIX session, or 0 if the process has gone."""
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def _resident_bytes(pid: int) -> int:
    """Return a process's resident memory, shared pages included. This is quick."""
    fields = tags.status_of(pid)
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if len(fields) > 21 else 0


def _mapped_bytes(pid: int, prefix: str) -> int:
    """Return the sum of the figures in /proc/PID/smaps whose names start with `prefix`. This is slow."""
    for name in ("smaps_rollup", "smaps"):  # gVisor has only the second.
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(prefix))
    return _resident_bytes(pid)


def main(folder_to_remove: str) -> None:
    """Run the host's supervisor until the host ends, and then clean up. Standard input is the link to the host."""
    # If the host itself runs in a kernel, that kernel's tag would get this process killed before it had cleaned up.
    tags.apply(None)
    libc.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    link = Link(0)
    supervisor = Supervisor(link)
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            link.send({"id": 0})  # The host waits for this first message.
            supervisor.serve()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        supervisor.kill_everything()
        supervisor.finish_journals()
        shutil.rmtree(folder_to_remove, ignore_errors=True)
    os._exit(0)  # The host waits for this exit, and Python's own takes milliseconds.
