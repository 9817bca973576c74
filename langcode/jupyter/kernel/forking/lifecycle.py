"""The life of a kernel process. It is either dormant (a template or a checkpoint) or serving.

    template --fork--> kernel --fork--> checkpoint --fork--> kernel ...

Each copy returns to the one loop in `Lifecycle.run`, so the stack is no deeper after many generations.
Every order brings a new link, on which the new process answers, or the old one says why there is none.
"""

from __future__ import annotations

import contextlib
import gc
import os
import site
import sys
import sysconfig
from typing import Any, NoReturn

from ..process import brands
from ..process.link import Link
from ..shell.ipython import Interpreter
from ..shell.sockets import Sockets
from . import descriptors
from .forking import Snapshot, fork_orphan, reap


class Lifecycle:
    def __init__(self, interpreter: Interpreter, link: Link) -> None:
        self._interpreter = interpreter
        self._link = link
        self._is_template = True
        self._packages = _fingerprint(_package_paths())
        self._snapshot = self._take_snapshot(set(), None) if brands.SUPPORTED else None
        self._stderr = -1

    def run(self) -> NoReturn:
        can_fork = self._snapshot is not None and not self._snapshot.hazards
        gc.collect()
        gc.freeze()  # Otherwise the first collection in each kernel would copy every page.
        self._link.send({"can_fork": can_fork})
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._serve(self._wake(self._lie_dormant(can_fork or not self._is_template)))
        os._exit(0)

    def _take_snapshot(self, ours: set[int], sockets: Sockets | None) -> Snapshot:
        ours = {0, 1, 2, self._link.fileno(), *self._interpreter.event_loop.descriptors, *ours}
        return Snapshot(
            self._interpreter.shell, lambda number: number in ours or bool(sockets and sockets.holds(number))
        )

    def _fork(self, order: dict[str, Any]) -> bool:
        """True in the new process, which has then taken over the order's link and brand."""
        try:
            go_between = fork_orphan()
        except OSError as error:
            _decline(order, error=f"fork failed: {error}")
            return False
        if go_between:
            _decline(order)
            reap(go_between)
            return False
        os.setsid()
        self._take_over(order)
        return True

    def _take_over(self, order: dict[str, Any]) -> None:
        brands.wear(order["brand"])
        self._link.close()
        self._link = Link(order["descriptors"][0])

    def _lie_dormant(self, can_fork: bool) -> dict[str, Any]:
        """Return only in a process that is to be a kernel."""
        while True:
            for order in self._link.receive():
                if not can_fork:
                    self._take_over(order)
                    return order
                if self._is_template and self._packages != _fingerprint(list(self._packages)):
                    _decline(order, stale=True)
                elif self._fork(order):
                    self._interpreter.event_loop.detach_from_parent()
                    return order

    def _wake(self, order: dict[str, Any]) -> Sockets:
        _, stdout, self._stderr = order["descriptors"]
        os.dup2(stdout, 1)
        os.dup2(self._stderr, 2)
        self._interpreter.outlet.connect(stdout, bytes.fromhex(order["mark"]))
        sockets = Sockets(order["connection_file"])
        self._interpreter.connect(sockets)
        if self._is_template:
            self._interpreter.enter_folder(order["cwd"])
        self._link.send({"pid": os.getpid()})
        if self._snapshot is not None:
            self._snapshot.revive(fresh=self._is_template)
        self._snapshot, self._is_template = None, False
        return sockets

    def _serve(self, sockets: Sockets) -> None:
        """Return only in a new checkpoint."""
        while True:
            while (request := sockets.receive()) is not None:
                try:
                    self._interpreter.handle(*request)
                except SystemExit:
                    self._exit(alone=False)
                for number, copy in ((1, self._interpreter.outlet.descriptor), (2, self._stderr)):
                    if not descriptors.is_open(number):
                        os.dup2(copy, number)
            if self._link.fileno() in self._interpreter.event_loop.idle(
                [self._link.fileno(), *sockets.signals]
            ):
                for order in self._link.receive():
                    if order["op"] == "exit":
                        self._exit(order["alone"])
                    if self._checkpoint(order, sockets):
                        return

    def _checkpoint(self, order: dict[str, Any], sockets: Sockets) -> bool:
        output = {self._interpreter.outlet.descriptor, self._stderr}
        try:
            snapshot = self._take_snapshot({*output, *order["descriptors"]}, sockets)
        except Exception as error:
            _decline(order, error=f"the kernel could not be examined: {error!r}")
            return False
        if snapshot.hazards and not order["force"]:
            _decline(order, hazards=snapshot.hazards)
        elif self._fork(order):
            self._snapshot = snapshot
            sockets.abandon()
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), 1)
                os.dup2(nothing.fileno(), 2)
            self._interpreter.outlet.descriptor = 1
            for descriptor in output:
                os.close(descriptor)
            snapshot.settle()
            self._link.send({"pid": os.getpid()})
            return True
        snapshot.pools.resume()
        return False

    def _exit(self, alone: bool) -> NoReturn:
        """Exit handlers may delete what a fork of this kernel still uses, so they run only if it is `alone`."""
        try:
            descriptors.flush_python_files()
            if alone:
                self._interpreter.finalize()
        finally:
            os._exit(0)


def _decline(order: dict[str, Any], **reason: object) -> None:
    link, *others = order["descriptors"]
    with contextlib.closing(Link(link)) as reply, contextlib.suppress(OSError):
        if reason:
            reply.send(reason)
    for descriptor in others:
        os.close(descriptor)


def _package_paths() -> list[str]:
    """Installing a package changes its site folder. Modules loaded from anywhere else are watched singly."""
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    sites += [entry for entry in sys.path if entry.endswith("-packages")]
    settled = (*sites, sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    return sites + [file for file in files if isinstance(file, str) and not file.startswith(settled)]


def _fingerprint(paths: list[str]) -> dict[str, int | None]:
    return {path: os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths}
