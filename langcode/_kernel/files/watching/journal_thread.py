"""The supervisor's thread for the journals of one session and its forks.

It answers the kernels' paused calls and the host's requests, one at a time, so the trackers need no locks. It runs in
the supervisor because Linux may let only an ancestor read a process's memory, and because the supervisor outlives a
killed host: the thread then restores the provisional marks.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
import threading
import time
from typing import Any

from ...process import tags
from ...process.link import Link
from .. import abandoned, audit_hook, places
from ..tree import reason_for
from . import holders, syscalls
from .attribution import WriteRefused
from .watcher import WatchTracker

_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CALL, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_NO_CALL = bytes(_CALL.size)
_GO_ON = _WAKE_ON_THIS_CORE = 1
_GAP_MILLISECONDS, _QUIET_MILLISECONDS, _HEARTBEAT_MILLISECONDS, _IDLE_MILLISECONDS = 1, 20, 100, 2000
_DYING_SECONDS = 2
_NOT_SERVERS = ("/run/nscd/", "/run/systemd/", "/run/dbus/", "/var/lib/sss/", "/dev/log", "/tmp/.X11-unix/")
"""System sockets that the C library and others use to look up users and hosts, or to log. Connecting is harmless."""


class JournalThread(threading.Thread):
    """Serves the host on the socket `descriptor`, until the host closes it or dies.

    A request's "op" is "probe" or "listen", which set up a kernel's filter, or else a method of `WatchTracker`.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(daemon=True)
        self._link = Link(descriptor)
        self._reader = syscalls.PausedCallReader()
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)
        self._listeners: set[int] = set()
        self._names: dict[int, str] = {}
        self._trackers: dict[str, WatchTracker] = {}
        self._by_tag: dict[int | None, WatchTracker] = {}
        self._own_sockets: set[str] = set()

    def hang_up(self) -> None:
        """Make the thread end as if the host had gone. Another thread may call this."""
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._serve()
                    self._wait_idle()
        finally:
            self._end()

    def _serve(self) -> None:
        """Answer paused calls and requests, until none has come for `_QUIET_MILLISECONDS`."""
        while ready := self._poller.poll(_GAP_MILLISECONDS) or self._wait_after_gap():
            for descriptor, event in ready:
                if descriptor not in self._listeners:
                    for request in self._link.receive():
                        self._link.send(self._answer(request))
                elif event & select.POLLIN:
                    self._take_call(descriptor)
                else:  # No process has this filter any more.
                    self._poller.unregister(descriptor)
                    self._listeners.remove(descriptor)
                    os.close(descriptor)

    def _wait_after_gap(self) -> list[tuple[int, int]]:
        for tracker in self._trackers.values():
            if tracker.attribution.just_opened:
                tracker.attribution.after_burst()
        return self._poller.poll(_QUIET_MILLISECONDS)

    def _wait_idle(self) -> None:
        """Wait for the next paused call or request. Meanwhile, record what others do to the cells' files."""
        while True:
            self._reader.forget_folders()
            poller, milliseconds = select.poll(), None
            for descriptor in (self._link.fileno(), *self._listeners):
                poller.register(descriptor, select.POLLIN)
            for tracker in self._trackers.values():
                tracker.attribution.on_quiet()
                if tracker.attribution.events.descriptor is not None:
                    poller.register(tracker.attribution.events.descriptor, select.POLLIN)
                    milliseconds = milliseconds or (None if tracker.journal.marks else _IDLE_MILLISECONDS)
                if tracker.attribution.is_busy:
                    milliseconds = _HEARTBEAT_MILLISECONDS
            if not poller.poll(milliseconds):
                for tracker in self._trackers.values():
                    if not tracker.journal.marks:
                        tracker.attribution.events.close()
            if self._poller.poll(_QUIET_MILLISECONDS):
                return

    # Paused calls

    def _take_call(self, listener: int) -> None:
        """Receive one paused call from a filter's descriptor, and let it go on or make it fail."""
        try:
            number, pid, _, call, _, _, *arguments = _CALL.unpack(fcntl.ioctl(listener, _RECEIVE, _NO_CALL))
        except OSError:  # The calling process has been killed or interrupted.
            return
        tracker, error = self._by_tag.get(tags.of(pid)), 0
        if tracker is not None and (tracker.journal.marks or self._names[call] == "bind"):
            try:
                error = self._handle_call(tracker, pid, self._names[call], tuple(arguments))
            except WriteRefused as refusal:
                error = errno.ENOSPC
                self._link.send(
                    {"note": f"A write was refused, since {refusal}.", "folder": tracker.journal.folder}
                )
            except Exception as failure:
                if getattr(failure, "errno", None) not in (errno.ESRCH, errno.EFAULT, errno.ENOENT):
                    tracker.journal.add_remaining(
                        f"A write by process {pid} could not be looked at: {reason_for(failure)}."
                    )
        try:
            fcntl.ioctl(listener, _SEND, _ANSWER.pack(number, 0, -error, 0 if error else _GO_ON))
        except OSError:  # The calling process has been killed.
            return

    def _handle_call(self, tracker: WatchTracker, pid: int, name: str, arguments: tuple[int, ...]) -> int:
        """Record what a paused call is about to change. Returns the errno that it must fail with, or else 0."""
        form, reader = syscalls.FORMS[name], self._reader
        if tracker.is_paused and os.getsid(pid) == pid:  # Only the kernel's main thread leads its session.
            return 0
        if not form.paths:
            return self._handle_socket_call(tracker, pid, form.action, *reader.address(pid, arguments))
        reader.is_in_sandbox = tracker.tree.mounts is not None
        flags = reader.flags(pid, name, form, arguments)
        if tracker.writes.on_call(form.action, reader.paths(pid, form, flags, arguments), flags):
            reader.forget_folders()
            tracker.forget_folders()
        return 0

    def _handle_socket_call(
        self, tracker: WatchTracker, pid: int, action: str, host: str, port: int | None
    ) -> int:
        """Record a `bind`, or report or refuse a `connect`. A Unix socket has its path as `host`, and no `port`."""
        path = (
            self._reader.socket_path(pid, host, action == syscalls.CONNECT) if host and port is None else None
        )
        if action == syscalls.BIND:
            if path is not None:
                self._own_sockets.add(path)
                if tracker.journal.marks:
                    tracker.writes.on_call(syscalls.CREATE, [path], 0)
            return 0
        if port is None:
            is_harmless = (
                path is None or path in self._own_sockets or path.startswith(_NOT_SERVERS) or "/pymp-" in path
            )
            if is_harmless or not os.path.exists(f"/proc/{pid}/root{path}"):
                return 0
        # Port 53 is DNS. The C library connects to port 0, without sending anything, to sort a name's addresses.
        elif port in (0, 53) or not tracker.journal.header["has_network"]:
            return 0
        address = str(path) if port is None else f"{host}:{port}"
        if not tracker.refuses_connections:
            tracker.journal.add_remaining(audit_hook.describe_connection(address))
            return 0
        tracker.has_refused_connection = True
        note = f"A connection to {address} was refused. {audit_hook.REFUSED_CONNECTION}."
        self._link.send({"note": note, "folder": tracker.journal.folder})
        return errno.EPERM

    # The host's requests

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        folder, op, arguments = request["folder"], request["op"], request["arguments"]
        value = None
        try:
            if op == "probe":
                value = self._probe(**arguments)
            elif op == "listen":
                self._listen(request["descriptors"], **arguments)
            else:
                value = self._ask_tracker(folder, request["header"], op, arguments)
        except Exception as error:
            return {
                "id": request["id"],
                "error": reason_for(error) if isinstance(error, OSError) else repr(error),
            }
        finally:
            self._reader.forget_folders()
        return {"id": request["id"], "value": value}

    def _ask_tracker(self, folder: str, header: dict[str, Any], method: str, request: dict[str, Any]) -> Any:
        """Pass a request to the tracker of the journal in `folder`, which is opened at its first request."""
        if folder not in self._trackers:
            self._trackers[folder] = WatchTracker(folder, header)
            _expire_once(places.home_of(folder))
        tracker = self._trackers[folder]
        try:
            return tracker.answer(method, request)
        finally:
            if tracker.is_released:
                del self._trackers[folder]
                # Closing inotify takes many milliseconds, which the host need not wait for.
                threading.Thread(target=tracker.attribution.events.close, daemon=True).start()
            # The request may have added a kernel, or closed the tracker.
            self._by_tag = {tag: each for each in self._trackers.values() for tag in each.tags}

    def _probe(self, tag: int) -> int | None:
        """Return the process id of the kernel with this tag, or None if its writes cannot be watched.

        Watching needs tags to recognise the kernel's children, and the right to read the kernel's memory.
        """
        if not tags.AVAILABLE:
            return None
        # The kernel cannot be asked, since a sandbox has process ids of its own.
        pid = min(holders.processes_of([tag]), key=_start_order)
        try:
            # Address 1 is never mapped, so EFAULT shows that reading is allowed.
            self._reader.memory(pid, 1, 1)
        except OSError as error:
            if error.errno == errno.ESRCH:
                raise
            return pid if error.errno == errno.EFAULT else None
        return pid

    def _listen(self, descriptors: list[int], names: dict[str, str]) -> None:
        """Start receiving a filter's paused calls. `names` gives the name of each system call by its number."""
        (listener,) = descriptors
        if os.readlink(f"/proc/self/fd/{listener}") != "anon_inode:seccomp notify":
            os.close(listener)
            raise OSError(errno.EINVAL, "the kernel sent something other than its filter's listener")
        with contextlib.suppress(OSError):  # This flag halves the cost of a paused call, from Linux 6.6 on.
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)
        self._names = {int(number): name for number, name in names.items()}
        self._listeners.add(listener)
        self._poller.register(listener, select.POLLIN)

    # When the host has gone

    def _end(self) -> None:
        """End the kernels and restore the provisional marks of any journal that is still open: its host was killed."""
        watched, deadline = {tag for each in self._trackers.values() for tag in each.tags}, time.monotonic()
        for tracker in self._trackers.values():
            tracker.lock.take()  # A new session in this working folder will wait until the restore is done.
        while watched and tags.kill(watched) and time.monotonic() < deadline + _DYING_SECONDS:
            time.sleep(0.002)
        for descriptor in self._listeners:
            os.close(descriptor)
        for tracker in self._trackers.values():
            with contextlib.suppress(Exception):  # The journal then stays on disk, for the next session.
                tracker.close()
            tracker.attribution.events.close()
        self._link.close()


def _start_order(pid: int) -> tuple[int, bool]:
    """A sort key that puts a kernel before its children: the start time, and then the session's leader first."""
    fields = tags.status_of(pid)
    return (int(fields[19]), int(fields[3]) != pid) if len(fields) > 19 else (2**63, True)


_expired: set[str] = set()


def _expire_once(home: str) -> None:
    if home not in _expired:
        _expired.add(home)
        threading.Thread(target=abandoned.expire, args=(home,), daemon=True).start()
