"""Sending a copy of the variables to the host, a chunk at a time.

A copy is a manifest and some pickles. The manifest's `records` describe the pickles in order: the `names` of
their variables, the `sizes` of their parts, and, for a checkpoint, the `digests` of the pieces that the parts
are cut into. The first two records have no names, and hold what `surroundings.py` captures. In a
checkpoint, any later record without names is a database's dump.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import pickle
import platform
import time
from collections.abc import Generator, Iterator
from typing import Any

from ..databases import duckdb
from ..transfer.wire import CHUNK_BYTES, Refusal
from . import connections, host_file, open_files, surroundings
from .groups import kernel_groups, variables_of
from .pickling import Pickled, Pickling
from .sharing import Group
from .variables import get_shell
from .watchdog import watchdog
from .watching import Held, kernel_watch

STEP_SECONDS = 1.0
"""After this long a request is answered, so that only a single slow value can run into the host's timeout."""
_PIECE_BYTES = 1 << 20
_WRITTEN_BYTES = 64 << 20
"""In one request. The host takes their checksum during the next."""

Piece = tuple[str, Any]
"""A digest and its bytes. Empty bytes are nothing to send, and only give the request a chance to end."""

_transfers: dict[str, Generator[Piece, None, dict[str, Any]]] = {}


def python_version() -> dict[str, str]:
    """What must be the same for bytecode to run, and a name for it."""
    name = f"{platform.python_implementation()} {platform.python_version()}"
    return {"name": name, "bytecode": importlib.util.MAGIC_NUMBER.hex()}


def pieces(pickled: Pickled, sizes: list[int]) -> Iterator[memoryview]:
    """Cut a pickle and its buffers, so that a change to a large one costs only the pieces that differ.

    The length of each part is added to `sizes`.
    """
    for part in pickled.parts:
        blocks = part() if callable(part) else part
        sizes.append(sum(map(len, blocks)))
        for block in blocks:
            for start in range(0, len(block), _PIECE_BYTES):
                yield memoryview(block)[start : start + _PIECE_BYTES]


def digest_of(piece: Any) -> str:
    """SHA-1 is the quickest hash in the standard library that no two pieces share by accident."""
    return hashlib.sha1(piece, usedforsecurity=False).hexdigest()


def begin(
    transfer: str, root: str | None, known: list[str] | None, copy: str | None, files: bool, **target: Any
) -> Any:
    """Start a copy, and answer as `proceed` does.

    `known` has the digests of the pieces that the host has; None asks for all the bytes, without digests.
    `copy` is the name under which the kernel holds its own part of a checkpoint, if it is to. With `files`, that
    checkpoint has the content of open databases in files.
    """
    kernel_watch().listen(root)
    _transfers[transfer] = _OutgoingCopy(None if known is None else set(known), copy, files).run()
    return proceed(transfer, **target)


def proceed(transfer: str, file: dict[str, Any] | None, offset: int) -> tuple[dict[str, Any], bytes]:
    """Give the next pieces' digests and sizes, with their bytes. The last answer has the manifest.

    If the host's `file` can be written to, pieces go there instead, and the answer counts them as `written`.
    """
    sent: list[Piece] = []
    written, size, manifest, deadline = 0, 0, None, time.monotonic() + STEP_SECONDS
    with watchdog.running(), host_file.open_at(file, "r+b", offset) or contextlib.nullcontext() as opened:
        try:
            while (
                size + _PIECE_BYTES <= CHUNK_BYTES
                and written < _WRITTEN_BYTES
                and time.monotonic() < deadline
            ):
                digest, piece = next(_transfers[transfer])
                if opened and not sent and _write(opened, piece):
                    written += len(piece)
                elif piece:
                    sent.append((digest, piece))
                    size += len(piece)
        except StopIteration as end:
            manifest = end.value
            del _transfers[transfer]
    listing = [[digest, len(piece)] for digest, piece in sent]
    return {"written": written, "pieces": listing, "manifest": manifest}, b"".join(piece for _, piece in sent)


def _write(file: Any, piece: Any) -> bool:
    """A failure may come from a limit on the kernel alone, so the host gets to try."""
    try:
        return bool(file.write(piece) == len(piece))
    except OSError:
        return False


def abandon(transfer: str) -> None:
    """Let go of a copy that will not be finished."""
    _transfers.pop(transfer, None)


def release(copies: list[str]) -> None:
    """Let go of the values that were held for these copies."""
    for copy in copies:
        kernel_watch().held.pop(copy, None)


class _OutgoingCopy:
    def __init__(self, known: set[str] | None, name: str | None, files: bool) -> None:
        self._known, self._name, self._files = known, name, files
        self._watch, self._namespace = kernel_watch(), get_shell().user_ns
        self._describing = connections.Describing(is_saved=known is None)
        self._pickling = Pickling(self._namespace, self._watch.root, is_saved=known is None)
        self._pickling.describe = self._describing.describe
        self._records: list[dict[str, Any]] = []
        self._uncopied: dict[str, str] = {}
        self._partial: dict[str, str] = {}
        self._open_files: list[open_files.OpenFile] = []
        self._handles: dict[str, list[Any]] = {}
        self._dumps: dict[object, dict[str, Any]] = {}

    def run(self) -> Generator[Piece, None, dict[str, Any]]:
        """Yields the pieces, and returns the manifest."""
        watch, groups = self._watch, kernel_groups().current()
        lineage, state = watch.clients.lineage(), surroundings.capture(watch.root)
        if self._known is not None:  # The environment has secrets, which must not get into a saved state.
            state.update(watch.pack(self._pickling))
            open_files.flush_all()
        held = None if self._name is None else Held(watch, groups)
        for each in (state, surroundings.capture_generators()):
            self._records.append((yield from _send([], self._pickling.dump(each), self._known)))
        order = {name: index for index, name in enumerate(list(self._namespace))}
        for group in sorted(groups, key=lambda group: min(order.get(name, len(order)) for name in group.ids)):
            yield from self._copy_group(group)
        yield from self._copy_default_connection()
        if held is not None:
            held.values = {name: self._namespace[name] for name in self._uncopied if name in self._namespace}
            held.files = self._open_files
            held.connections = yield from self._copy_databases(held)
            watch.held[str(self._name)] = held
        if self._known is not None:
            self._describing.finish(self._dumps)
        return {
            "python": python_version(),
            "records": self._records,
            "uncopied": dict(sorted(self._uncopied.items())),
            "partial": self._partial,
            "lineage": lineage,
        }

    def _is_known(self, record: dict[str, Any]) -> bool:
        return self._known is not None and self._known.issuperset(record["digests"])

    def _copy_group(self, group: Group) -> Iterator[Piece]:
        record = group.record
        if record is None or not self._is_known(record):
            names, pickled, reasons = self._pickling.dump_variables(variables_of(group))
            record = {"names": [], "digests": [], "uncopied": reasons}
            yield "", b""
            if names:
                record.update((yield from self._send_values(names, pickled)))
            if self._known is not None and not pickled.files and not pickled.handles:
                group.record = record
        self._uncopied.update(record["uncopied"])
        if record["names"]:
            self._records.append({key: value for key, value in record.items() if key != "uncopied"})

    def _send_values(self, names: list[str], pickled: Pickled) -> Generator[Piece, None, dict[str, Any]]:
        self._open_files += pickled.files
        if pickled.handles:
            self._handles[names[0]] = pickled.handles
        if pickled.losses:
            self._partial[names[0]] = connections.lacking(pickled.losses)
        return _send(names, pickled, self._known)

    def _copy_default_connection(self) -> Iterator[Piece]:
        """A load puts it in the place of the session's own, so a saved state has it only if it holds something."""
        if (default := duckdb.default_connection()) is None:
            return
        self._handles[connections.DEFAULT] = [default]
        try:
            if self._known is not None or connections.has_content(default):
                pickled = self._pickling.dump([default])
                self._records.append((yield from self._send_values([connections.DEFAULT], pickled)))
        except Refusal as refusal:
            self._uncopied[connections.DEFAULT] = str(refusal)

    def _copy_databases(self, held: Held) -> Generator[Piece, None, connections.HeldConnections]:
        """Also those that uncopied values and the session's own modules hold."""
        others = {**held.values, **{name: list(vars(each).values()) for name, each in held.modules.items()}}
        for name, value in others.items():
            if found := connections.handles_in(value):
                self._handles[name] = [*self._handles.get(name, ()), *found]
        kept = connections.HeldConnections(self._handles, self._describing, self._files)
        for database in kept.databases:
            record = database.known_record()
            try:
                if record is None or not self._is_known(record):
                    pickled = self._pickling.dump(pickle.PickleBuffer(database.dump(self._describing)))
                    record = yield from _send([], pickled, self._known)
            except Refusal as refusal:
                database.refusal = str(refusal)
                continue
            database.record = len(self._records)
            self._records.append(record)
            if database.key is not None:
                self._dumps[database.key] = record
        return kept


def _send(
    names: list[str], pickled: Pickled, known: set[str] | None
) -> Generator[Piece, None, dict[str, Any]]:
    record: dict[str, Any] = {"names": names, "sizes": [], "digests": [], "has_code": pickled.has_code}
    if known is None:
        yield from (("", piece) for piece in pieces(pickled, record["sizes"]))
        return record
    for piece in map(
        bytes, pieces(pickled, record["sizes"])
    ):  # A thread must not change it between hashing and sending.
        digest = digest_of(piece)
        record["digests"].append(digest)
        yield digest, b"" if digest in known else piece
        known.add(digest)
    return record
