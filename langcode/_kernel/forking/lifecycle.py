"""The life of a kernel process. It is either waiting to be forked (a template or a checkpoint) or serving.

    template --fork--> kernel --fork--> checkpoint --fork--> kernel ...
    template --fork--> a sandbox's supervisor, which is also its template --fork--> kernel ...

Each copy returns to the one loop in `Lifecycle.run`, so the stack is no deeper after many generations.

An order to fork brings only a tag and a new link. On that link the new process reads its settings and answers,
or the old one says why there is no new one. So a template never holds one session's settings, where the next
session's kernel could find them.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ..confinement import packages
from ..confinement.explaining import explain
from ..confinement.forked import become_first_process
from ..files.watching import filtering
from ..process import tags
from ..process.link import Link
from ..process.supervisor import Supervisor
from ..shell.ipython import ForkableKernel
from ..shell.sockets import Sockets
from . import descriptors
from .imports import Imports
from .state import ForkState, fork, fork_orphan, reap

_SPARE_SECONDS = 0.001
"""A fork whose settings have not come by now was ordered ahead of its session."""


class Lifecycle:
    """Starts as a template."""

    def __init__(self, interpreter: ForkableKernel, link: Link) -> None:
        self._interpreter = interpreter
        self._link = link
        self._imports: Imports | None = Imports()
        """None once this process is no longer a template."""
        self._state: ForkState | None = None
        """None in a template that cannot be forked, and in a kernel."""
        self._supervisor: Supervisor | None = None
        """Only in a sandbox's first process."""
        self._sockets: Sockets | None = None
        """Only in a kernel that the host has asked to listen."""
        self._stderr = -1
        self._has_filter = False
        """Whether this process, or the one that it is a fork of, has loaded the filter that pauses writes."""

    def run(self, **greeting: object) -> NoReturn:
        """Tell the host that the template is ready, and follow its orders until it closes the link."""
        self._state = ForkState(self._interpreter.shell)
        if self._state.prepare(self._own_descriptors().__contains__):
            self._state.resume()
            self._state = None
        gc.collect()
        gc.freeze()  # Otherwise the first collection in each kernel would copy every page.
        try:
            self._link.send({"can_fork": self._state is not None, **greeting})
            while True:
                self._wait_to_be_forked()
                self._become_kernel()
                self._serve()
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException as error:
            self._link.send({"error": f"{type(error).__name__}: {error}"})
            traceback.print_exc()
        finally:
            os._exit(1)

    def _own_descriptors(self) -> set[int]:
        return {0, 1, 2, self._link.fileno(), *self._interpreter.event_loop.descriptors}

    def _fork(self, order: dict[str, Any]) -> bool:
        """Return True in the new process, which has then taken over the order's link and tag."""
        is_orphaned = self._supervisor is None and order["op"] != "sandbox"
        try:
            pid = fork_orphan() if is_orphaned else fork()
        except OSError as error:
            _decline(order, error=f"fork failed: {error}")
            return False
        if pid:
            _decline(order)
            if is_orphaned:
                reap(pid)
            return False
        os.setsid()
        self._take_over(order)
        return True

    def _take_over(self, order: dict[str, Any]) -> None:
        tags.apply(order["tag"])
        self._link.close()
        self._link = Link(order["descriptors"][0])

    def _wait_to_be_forked(self) -> None:
        """Return only in a process that is to be a kernel."""
        orders: list[dict[str, Any]] = []
        while True:
            if not orders:
                if self._supervisor is not None:
                    self._supervisor.serve(until_readable=self._link.fileno())
                orders = self._link.receive()
                continue
            order = orders.pop(0)
            if self._state is None:
                self._take_over(order)
                return
            if order["op"] == "sandbox":
                signal.signal(
                    signal.SIGCHLD, signal.SIG_IGN
                )  # Its child waits for bubblewrap, and reaps itself.
            if self._imports is not None and self._imports.are_stale():
                _decline(order, stale=True)
            elif self._fork(order):
                while orders:  # They are for other sessions.
                    _decline(orders.pop())
                self._interpreter.event_loop.detach_from_parent()
                if order["op"] != "sandbox":
                    return
                ours = set(self._interpreter.event_loop.descriptors)
                self._supervisor, self._link = become_first_process(self._link, ours, self._state.files)

    def _become_kernel(self) -> None:
        if self._supervisor is not None:
            self._supervisor.leave()
            self._supervisor = None
            self._interpreter.event_loop.ignore_interrupts()
        is_spare = self._imports is not None and not self._link.is_readable(_SPARE_SECONDS)
        if is_spare:
            self._interpreter.rehearse()
        settings = self._link.receive_one()
        if is_spare and self._imports is not None and self._imports.are_stale():
            self._link.send({"stale": True})
            os._exit(0)
        stdout, self._stderr = settings["descriptors"]
        os.dup2(stdout, 1)
        os.dup2(self._stderr, 2)
        self._interpreter.pipe.connect(stdout, bytes.fromhex(settings["mark"]))
        is_fresh = self._imports is not None
        if is_fresh:
            for name, value in settings["environ"].items():
                os.environ.setdefault(name, value)  # What the template's imports have set stays.
            self._interpreter.enter_folder(settings["cwd"])
        if settings["sandbox"]:
            if is_fresh:
                _add_import_path(settings["sandbox"]["import_path"])
            packages.activate()
            self._interpreter.explain = functools.partial(explain, settings["sandbox"])
        if self._state is not None:
            self._state.revive(fresh=is_fresh)
        self._state = self._imports = None
        self._link.send({"pid": os.getpid()})

    def _serve(self) -> None:
        """Return only in a new checkpoint."""
        while True:
            while self._sockets is not None and (request := self._sockets.receive()) is not None:
                self._answer(self._interpreter.handle, *request)
            watched = [self._link.fileno(), *(self._sockets.signals if self._sockets else ())]
            if self._link.fileno() not in self._interpreter.event_loop.idle(watched):
                continue
            for order in self._link.receive():
                if order["op"] == "request":
                    self._answer(self._interpreter.handle_from_host, order["request"])
                elif order["op"] == "listen":
                    self._listen(order["connection_file"])
                elif order["op"] == "filter":
                    self._load_filter(order)
                elif order["op"] == "exit":
                    self._exit(order["alone"])
                elif order["descriptors"] and self._checkpoint(order):
                    return

    def _answer(self, handle: Callable[..., None], *request: object) -> None:
        try:
            handle(*request)
        except SystemExit:
            self._exit(alone=False)
        for number, copy in ((1, self._interpreter.pipe.descriptor), (2, self._stderr)):
            if not descriptors.is_open(number):
                os.dup2(copy, number)

    def _listen(self, connection_file: str) -> None:
        with contextlib.suppress(Exception):  # The cell then runs without a way to ask for input.
            self._sockets = self._sockets or Sockets(connection_file)
            self._interpreter.connect(self._sockets)
        self._link.send({"listening": self._sockets is not None})

    def _load_filter(self, order: dict[str, Any]) -> None:
        """Have the supervisor told of each write from now on. The host passes the listener on to it."""
        with (
            contextlib.suppress(IndexError, OSError),
            contextlib.closing(Link(order["descriptors"][0])) as reply,
        ):
            if self._has_filter:
                reply.send({"is_new": False})
                return
            try:
                listener = filtering.load(bytes.fromhex(order["instructions"]), order["seccomp"])
            except OSError as error:
                reply.send({"error": str(error)})
                return
            self._has_filter = True
            reply.send({"is_new": True}, [listener])
            os.close(listener)

    def _checkpoint(self, order: dict[str, Any]) -> bool:
        """Return True in the checkpoint. Whatever goes wrong, the kernel carries on."""
        output = {self._interpreter.pipe.descriptor, self._stderr}
        ours = {*self._own_descriptors(), *output, *order["descriptors"]}
        state, sockets = ForkState(self._interpreter.shell), self._sockets
        try:
            hazards = state.prepare(
                lambda n: n in ours or bool(sockets and sockets.holds(n)), force=order["force"]
            )
        except BaseException as error:  # A cell's signal handler can raise anything.
            _decline(order, error=f"{type(error).__name__}: {error}")
        else:
            if hazards and not order["force"]:
                _decline(order, hazards=hazards)
            elif self._fork(order):
                self._become_checkpoint(state, output)
                return True
        try:
            state.resume()
        except Exception:
            traceback.print_exc()
        return False

    def _become_checkpoint(self, state: ForkState, output: set[int]) -> None:
        self._state = state
        with open(os.devnull, "wb", buffering=0) as nothing:
            os.dup2(nothing.fileno(), 1)
            os.dup2(nothing.fileno(), 2)
        self._interpreter.pipe.disconnect()
        for descriptor in output:
            os.close(descriptor)
        if self._sockets is not None:
            self._sockets.abandon()
            self._sockets = None
            self._interpreter.connect(None)
        state.detach()
        self._link.send({"pid": os.getpid()})

    def _exit(self, alone: bool) -> NoReturn:
        """Exit handlers may delete what a fork of this kernel still uses, so they run only if it is `alone`."""
        try:
            descriptors.flush_python_files()
            if alone:
                self._interpreter.finalize()
        finally:
            os._exit(0)


def _add_import_path(entries: list[str]) -> None:
    """A template for sandboxes could not see the folders that only this sandbox shows."""
    sys.path += [entry for entry in entries if entry not in sys.path and os.path.isdir(entry)]
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]


def _decline(order: dict[str, Any], **reason: object) -> None:
    """Close this process's copy of an order's link, after giving the reason why there is no fork, if any."""
    with contextlib.closing(Link(order["descriptors"][0])) as reply, contextlib.suppress(OSError):
        if reason:
            reply.send(reason)
