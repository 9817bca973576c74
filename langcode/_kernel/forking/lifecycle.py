"""Follows the host's orders in a template, a kernel or a checkpoint.

    template --fork--> kernel --fork--> checkpoint --fork--> kernel ...
    template --fork--> a sandbox's supervisor, which is also its template --fork--> kernel ...

Every fork returns to the one loop in `Lifecycle.run`, so the stack does not grow with each generation.

An order to fork carries only a new link, and a tag by which the supervisor will recognise the new process. The
new process reads its settings from that link, and answers on it. If no fork is made, the old process gives the
reason there instead. So a template never holds a session's settings, such as its environment variables, where a
later session's kernel could find them.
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
from ..confinement.entering import become_first_process
from ..confinement.explaining import explain
from ..files.watching import filtering
from ..process import tags
from ..process.link import Link
from ..process.supervisor import Supervisor
from ..shell.forkable import ForkableKernel
from ..shell.sockets import Sockets
from . import descriptors
from .fork_calls import fork, fork_orphan, fork_sibling, reap
from .preparation import ForkPreparation
from .staleness import ImportedFiles


class Lifecycle:
    """The role of this process, which starts as a template, and the steps from one role to the next."""

    def __init__(self, kernel: ForkableKernel, link: Link) -> None:
        self._kernel = kernel
        self._link = link
        self._imported_files: ImportedFiles | None = ImportedFiles()
        """What a template checks before each fork. None in a kernel or a checkpoint."""
        self._preparation: ForkPreparation | None = None
        """Set while this process waits to be forked. None in a kernel, and in a template that has hazards."""
        self._supervisor: Supervisor | None = None
        """Set only in a sandbox's first process, which supervises the sandbox while it waits."""
        self._sockets: Sockets | None = None
        """Set only in a kernel that the host has asked to open Jupyter's ZeroMQ sockets."""
        self._stderr = -1
        self._is_fork = False
        """Whether this process is a fork, and so the supervisor's child. A template's parent may be a launcher."""
        self._has_filter = False
        """Whether the seccomp filter that reports file writes is loaded. A fork inherits the filter."""
        self._orders: list[dict[str, Any]] = []
        """The orders that a kernel has received and not yet carried out."""
        if kernel.front_requests is not None:
            kernel.front_requests.next_input = self._next_input

    def run(self, **greeting: object) -> NoReturn:
        """Tell the host that the template is ready, and follow the host's orders until it closes the link.

        `greeting` has extra fields for that first message.
        """
        self._preparation = ForkPreparation(self._kernel.shell)
        if self._preparation.prepare(self._own_descriptors().__contains__):
            self._preparation.resume_original()
            self._preparation = None
        gc.collect()
        gc.freeze()  # Otherwise each kernel's first collection would write to, and so copy, every page.
        try:
            self._link.send({"can_fork": self._preparation is not None, **greeting})
            while True:
                self._become_kernel(self._wait_to_be_forked())
                self._run_cells()
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException as error:
            self._link.send({"error": f"{type(error).__name__}: {error}"})
            traceback.print_exc()
        finally:
            os._exit(1)

    def _own_descriptors(self) -> set[int]:
        return {0, 1, 2, self._link.fileno(), *self._kernel.event_loop.descriptors}

    def _fork(self, order: dict[str, Any]) -> bool:
        """Fork for an order. Returns True in the new process, and False in the old one."""
        pid = fork_sibling() if order["op"] == "checkpoint" and self._is_fork else None
        is_orphaned = pid is None and self._supervisor is None and order["op"] != "sandbox"
        try:
            if pid is None:
                pid = fork_orphan() if is_orphaned else fork()
        except OSError as error:
            _refuse_order(order, error=f"fork failed: {error}")
            return False
        if pid:
            os.close(order["descriptors"][0])
            if is_orphaned:
                reap(pid)
            return False
        os.setsid()
        self._is_fork = True
        self._adopt_order(order)
        return True

    def _adopt_order(self, order: dict[str, Any]) -> None:
        """Become the process that the order asked for, by taking its tag and its link."""
        tags.apply(order["tag"])
        self._link.close()
        self._link = Link(order["descriptors"][0])

    def _wait_to_be_forked(self) -> dict[str, Any]:
        """As a template or a checkpoint, fork for each order. This returns only in a new kernel, with its order."""
        orders: list[dict[str, Any]] = []
        while True:
            if not orders:
                if self._supervisor is not None:
                    self._supervisor.serve(until_readable=self._link.fileno())
                orders = self._link.receive()
                continue
            order = orders.pop(0)
            if self._preparation is None:  # This template cannot be forked, so it becomes the kernel itself.
                self._adopt_order(order)
                return order
            if order["op"] == "sandbox":
                # The child waits for bubblewrap, so we do not wait for the child. This lets Linux reap it.
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            if self._imported_files is not None and self._imported_files.have_changed():
                _refuse_order(order, stale=True)
            elif self._fork(order):
                while orders:  # The parent will carry out the remaining orders.
                    os.close(orders.pop()["descriptors"][0])
                self._kernel.event_loop.detach_from_parent()
                if order["op"] != "sandbox":
                    return order
                ours = set(self._kernel.event_loop.descriptors)
                self._supervisor, self._link = become_first_process(self._link, ours, self._preparation.files)

    def _become_kernel(self, order: dict[str, Any]) -> None:
        """Read the session's settings, connect to its output pipes, and tell the host that the kernel is ready."""
        if self._supervisor is not None:
            self._supervisor.leave()
            self._supervisor = None
            self._kernel.event_loop.ignore_interrupts()
        is_spare = order["op"] == "spare"
        if is_spare and not self._link.is_readable():
            self._kernel.rehearse()
        settings = self._link.receive_one()
        if is_spare and self._imported_files is not None and self._imported_files.have_changed():
            self._link.send({"stale": True})
            os._exit(0)
        stdout, self._stderr = settings["descriptors"]
        os.dup2(stdout, 1)
        os.dup2(self._stderr, 2)
        self._kernel.pipe.connect(stdout, bytes.fromhex(settings["mark"]))
        is_from_template = self._imported_files is not None
        if is_from_template:
            for name, value in settings["environ"].items():
                os.environ.setdefault(name, value)  # Values that the template's imports set are kept.
            self._kernel.enter_folder(settings["cwd"])
        if settings["sandbox"]:
            if is_from_template:
                _add_import_path(settings["sandbox"]["import_path"])
            packages.activate()
            self._kernel.explain = functools.partial(explain, settings["sandbox"])
        if self._preparation is not None:
            self._preparation.set_up_kernel(from_template=is_from_template)
        self._preparation = self._imported_files = None
        self._link.send({"pid": os.getpid()})

    def _run_cells(self) -> None:
        """As a kernel, answer requests and orders. This returns only in a new checkpoint."""
        while True:
            while self._sockets is not None and (request := self._sockets.receive()) is not None:
                self._answer(self._kernel.handle, *request)
            watched = [self._link.fileno(), *(self._sockets.signals if self._sockets else ())]
            if self._link.fileno() not in self._kernel.event_loop.idle(watched):
                continue
            self._orders += self._link.receive()
            while self._orders:
                order = self._orders.pop(0)
                if order["op"] == "request":
                    self._answer(self._kernel.handle_from_host, order["request"])
                elif order["op"] == "listen":
                    self._listen(order["connection_file"])
                elif order["op"] == "filter":
                    self._load_filter(order)
                elif order["op"] == "exit":
                    self._exit(order["alone"])
                elif order["descriptors"] and self._checkpoint(order):
                    self._orders.clear()
                    return

    def _next_input(self) -> str:
        """Wait for the line that a person types for `input()`. Other orders wait until the cell has ended."""
        while True:
            for order in self._orders:
                if order["op"] == "input":
                    self._orders.remove(order)
                    return str(order["value"])
            self._orders += self._link.receive()

    def _answer(self, handle: Callable[..., None], *request: object) -> None:
        """Handle one request. Then reopen standard output and standard error if the cell closed them."""
        try:
            handle(*request)
        except SystemExit:
            self._exit(alone=False)
        for number, copy in ((1, self._kernel.pipe.descriptor), (2, self._stderr)):
            if not descriptors.is_open(number):
                os.dup2(copy, number)

    def _listen(self, connection_file: str) -> None:
        """Open Jupyter's ZeroMQ sockets, and tell the host whether that worked."""
        with contextlib.suppress(Exception):  # Without sockets the cell still runs, but cannot ask for input.
            self._sockets = self._sockets or Sockets(connection_file)
            self._kernel.connect(self._sockets)
        self._link.send({"listening": self._sockets is not None})

    def _load_filter(self, order: dict[str, Any]) -> None:
        """Load the seccomp filter that pauses each file write until the supervisor has recorded it.

        The reply carries the descriptor on which the writes are reported. The host passes it to the supervisor.
        """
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
        """Fork a checkpoint, or tell the host why not. Returns True in the checkpoint, and False in the kernel.

        The kernel carries on whatever goes wrong.
        """
        output = {self._kernel.pipe.descriptor, self._stderr}
        ours = {*self._own_descriptors(), *output, *order["descriptors"]}
        preparation, sockets = ForkPreparation(self._kernel.shell), self._sockets
        try:
            hazards = preparation.prepare(
                lambda n: n in ours or bool(sockets and sockets.holds(n)), force=order["force"]
            )
        except BaseException as error:  # A signal handler that a cell installed can raise anything.
            _refuse_order(order, error=f"{type(error).__name__}: {error}")
        else:
            if hazards and not order["force"]:
                _refuse_order(order, hazards=hazards)
            elif self._fork_checkpoint(order, is_forced=bool(hazards)):
                self._become_checkpoint(preparation, output, is_forced=bool(hazards))
                return True
        try:
            preparation.resume_original()
        except Exception:
            traceback.print_exc()
        return False

    def _fork_checkpoint(self, order: dict[str, Any], *, is_forced: bool) -> bool:
        with contextlib.nullcontext() if is_forced else self._kernel.shell.around_checkpoint():
            return self._fork(order)

    def _become_checkpoint(self, preparation: ForkPreparation, output: set[int], *, is_forced: bool) -> None:
        """Close this process's copies of the kernel's pipes and sockets, and tell the host that it is ready."""
        self._preparation = preparation
        nothing = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nothing, 1)
        os.dup2(nothing, 2)
        self._kernel.pipe.disconnect()
        for descriptor in (nothing, *output):
            os.close(descriptor)
        if self._sockets is not None:
            self._sockets.abandon()
            self._sockets = None
            self._kernel.connect(None)
        preparation.set_up_checkpoint()
        self._link.send(
            {"pid": os.getpid(), "is_at_rest": not (is_forced or self._kernel.event_loop.has_work)}
        )

    def _exit(self, alone: bool) -> NoReturn:
        """Flush open files and exit.

        Exit handlers run only if the kernel is `alone`, which means that no forked session is still open. They
        might delete temporary files that such a session uses.
        """
        try:
            descriptors.flush_python_files()
            if alone:
                self._kernel.finalize()
        finally:
            os._exit(0)


def _add_import_path(entries: list[str]) -> None:
    """Add the import folders of this sandbox, which the template, shared by all sandboxes, could not see."""
    sys.path += [entry for entry in entries if entry not in sys.path and os.path.isdir(entry)]
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]


def _refuse_order(order: dict[str, Any], **reason: object) -> None:
    """Tell the host on an order's link why no fork was made, and close the link."""
    with contextlib.closing(Link(order["descriptors"][0])) as reply, contextlib.suppress(OSError):
        reply.send(reason)
