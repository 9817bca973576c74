"""Takes a copy of the variables, and sends it to the host a chunk at a time.

The host calls `begin`, and then `proceed` until an answer has the manifest. The manifest has these keys:

- `python`: the version of Python that wrote the pickles.
- `records`: for each pickle in order, the `names` of its variables, the `sizes` of its parts, and whether it
  `has_code`. A checkpoint's records also have the `digests` of their pieces.
- `uncopied`: the variables that could not be pickled, with the reasons.
- `partial`: the variables whose database connections would come back incomplete, with what they would lack.
- `lineage`: see `activity.py`.
- `is_at_rest`: whether no thread or task was running in the background.

The first two records have no names, and hold the state of the process (see `settings.py`). Any later record
without names is the dump of a database, which only checkpoints have.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib.util
import os
import pickle
import platform
import time
from collections.abc import Generator, Iterator
from importlib import import_module
from typing import Any, TypedDict

from ..databases import duckdb
from ..introspection import get_shell
from ..reachability import inert_arguments
from ..time_limits import time_limits
from ..transfer.wire import CHUNK_BYTES, Refusal
from . import background, connections, open_files, settings
from .groups import Group, kernel_groups, variables_of
from .holding import HeldCheckpoint, kernel_tracker
from .pickling import Pickled, VariablePickler

STEP_SECONDS = 1.0
"""A request is answered after about this long, so that only a single slow value can run into the host's timeout."""
_PIECE_BYTES = 1 << 20
_WRITTEN_BYTES = 64 << 20
"""The most that one request writes to the host's file. The host checksums those bytes during the next request."""

Piece = tuple[str, Any]
"""A digest and the piece's bytes. Empty bytes are not sent, and only give the request a chance to end."""

_transfers: dict[str, Generator[Piece, None, dict[str, Any]]] = {}


class HostFile(TypedDict):
    """A saved state's file on the host. If the kernel can open it, the bytes need not travel in messages.

    Attributes:
        path: The file's absolute path on the host.
        identity: Its device and inode numbers. In a sandbox, the same path may lead to another file.
    """

    path: str
    identity: list[int]


class CopyProgress(TypedDict):
    """An answer to the host. It comes with a chunk that has the bytes of the `pieces`.

    Attributes:
        written: How many bytes the kernel wrote to the host's file itself. They come before the chunk.
        pieces: The digest and the length of each piece in the chunk.
        manifest: The copy's manifest in the last answer, and otherwise None.
    """

    written: int
    pieces: list[tuple[str, int]]
    manifest: dict[str, Any] | None


def open_host_file(file: HostFile | None, mode: str, offset: int) -> Any:
    """Open the host's file, unbuffered and at an offset. Returns None if the kernel cannot reach that file."""
    if file is None:
        return None
    try:
        status = os.stat(file["path"])
        if [status.st_dev, status.st_ino] != file["identity"]:
            return None
        opened = open(file["path"], mode, buffering=0)  # noqa: SIM115
    except OSError:
        return None
    opened.seek(offset)
    return opened


def python_version() -> dict[str, str]:
    """Return this Python's name for messages, and the magic number that must match for its bytecode to run."""
    name = f"{platform.python_implementation()} {platform.python_version()}"
    return {"name": name, "bytecode": importlib.util.MAGIC_NUMBER.hex()}


def pieces(pickled: Pickled, sizes: list[int]) -> Iterator[memoryview]:
    """Cut a pickle and its buffers into pieces, so that a small change to a large value costs only a few of them.

    The length of each part is appended to `sizes`.
    """
    for part in pickled.parts:
        blocks = part() if callable(part) else part
        sizes.append(sum(map(len, blocks)))
        for block in blocks:
            for start in range(0, len(block), _PIECE_BYTES):
                yield memoryview(block)[start : start + _PIECE_BYTES]


def digest_of(piece: Any) -> str:
    """Return a digest of a piece that will not collide by accident."""
    return str(_hash_function()(piece).hexdigest())


@functools.cache
def _hash_function() -> Any:
    """XXH3 is ten times as fast as the standard library's best, but a kernel in another environment may lack it."""
    try:
        return import_module("xxhash").xxh3_128
    except (ImportError, AttributeError):
        return functools.partial(hashlib.sha1, usedforsecurity=False)


@inert_arguments
def begin(
    transfer: str,
    root: str | None,
    known: list[str] | None,
    copy: str | None,
    files: bool,
    file: HostFile | None,
    offset: int,
    released: list[str],
) -> tuple[CopyProgress, bytes]:
    """Start a copy, and answer as `proceed` does.

    Args:
        transfer: The name by which later calls refer to this transfer.
        root: The session's folder, if the host knows it.
        known: For a checkpoint, the digests of the pieces that the host already has. None asks for a saved state:
            all the bytes are sent, without digests.
        copy: The name under which the kernel keeps a `HeldCheckpoint`, or None to keep nothing.
        files: Whether the checkpoint covers files, and so includes the content of open database files.
        file: As for `proceed`.
        offset: As for `proceed`.
        released: As for `release`.
    """
    release(released)
    kernel_tracker().begin_request(root)
    _transfers[transfer] = _OutgoingCopy(None if known is None else set(known), copy, files).run()
    return proceed(transfer, file, offset)


@inert_arguments
def proceed(transfer: str, file: HostFile | None, offset: int) -> tuple[CopyProgress, bytes]:
    """Work for about a second, and return the next pieces.

    If the kernel can write to the host's `file`, it writes the pieces there from `offset` on, and does not send
    them.
    """
    sent: list[Piece] = []
    written, size, manifest, deadline = 0, 0, None, time.monotonic() + STEP_SECONDS
    with time_limits.enforced(), open_host_file(file, "r+b", offset) or contextlib.nullcontext() as opened:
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
    listing = [(digest, len(piece)) for digest, piece in sent]
    return {"written": written, "pieces": listing, "manifest": manifest}, b"".join(piece for _, piece in sent)


def _write(file: Any, piece: Any) -> bool:
    """Write a piece, and return whether that worked. If not, the host gets to try: the kernel may have a size limit."""
    try:
        return bool(file.write(piece) == len(piece))
    except OSError:
        return False


@inert_arguments
def abandon(transfer: str) -> None:
    """Forget a copy that will not be finished."""
    _transfers.pop(transfer, None)


@inert_arguments
def release(copies: list[str]) -> None:
    """Drop what the kernel holds for these copies, which the host has closed."""
    for copy in copies:
        kernel_tracker().held.pop(copy, None)


@inert_arguments
def release_locks(latest: str) -> None:
    """Let the connections close that lock a file, if cells had dropped them by the time of the `latest` copy.

    A notebook keeps many copies for a long time, and its user would have no way to reach such a connection.
    """
    held = kernel_tracker().held
    if (present := held[latest].connections) is not None:
        found = [each.connections.forget_dropped_locks(present) for each in held.values() if each.connections]
        if any(found):
            gc.collect()  # A connection and its cache of statements refer to each other.


class _OutgoingCopy:
    """One copy that is being taken. The arguments are as for `begin`."""

    def __init__(self, known: set[str] | None, name: str | None, files: bool) -> None:
        self._known, self._name, self._files = known, name, files
        self._tracker, self._namespace = kernel_tracker(), get_shell().user_ns
        self._describer = connections.HandleDescriber(is_saved=known is None)
        self._pickler = VariablePickler(self._namespace, self._tracker.root, is_saved=known is None)
        self._pickler.describe = self._describer.describe
        self._records: list[dict[str, Any]] = []
        self._uncopied: dict[str, str] = {}
        self._partial: dict[str, str] = {}
        self._open_files: list[open_files.OpenFile] = []
        self._handles: dict[str, list[Any]] = {}
        self._dumps: dict[object, dict[str, Any]] = {}

    def run(self) -> Generator[Piece, None, dict[str, Any]]:
        """Yield the pieces of the copy, and return its manifest."""
        tracker, groups = self._tracker, kernel_groups().current()
        is_at_rest = not background.running()
        lineage, state = tracker.clients.lineage(), settings.capture_basics(tracker.root)
        # Only for a checkpoint. This has the environment, whose secrets must not get into a saved state.
        if self._known is not None:
            state.update(tracker.pack(self._pickler))
            open_files.flush_all()
        held = None if self._name is None else HeldCheckpoint(tracker, groups)
        for each in (state, settings.capture_generators()):
            self._records.append((yield from _send([], self._pickler.dump(each), self._known)))
        order = {name: index for index, name in enumerate(list(self._namespace))}
        for group in sorted(groups, key=lambda group: min(order.get(name, len(order)) for name in group.ids)):
            yield from self._copy_group(group)
        yield from self._copy_default_connection()
        if held is not None:
            held.values = {name: self._namespace[name] for name in self._uncopied if name in self._namespace}
            held.files = self._open_files
            held.connections = yield from self._copy_databases(held)
            tracker.held[str(self._name)] = held
        if self._known is not None:
            self._describer.finish(self._dumps)
        return {
            "python": python_version(),
            "records": self._records,
            "uncopied": dict(sorted(self._uncopied.items())),
            "partial": self._partial,
            "lineage": lineage,
            "is_at_rest": is_at_rest,
        }

    def _is_known(self, record: dict[str, Any]) -> bool:
        """Whether the host already has every piece of a record."""
        return self._known is not None and self._known.issuperset(record["digests"])

    def _copy_group(self, group: Group) -> Iterator[Piece]:
        """Pickle and send a group, unless the host has its latest record.

        A record with open files or database handles is never reused, since those can change without being
        mentioned.
        """
        record = group.record
        if record is None or not self._is_known(record):
            names, pickled, reasons = self._pickler.dump_variables(variables_of(group))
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
            self._partial[names[0]] = connections.describe_losses(pickled.losses)
        return _send(names, pickled, self._known)

    def _copy_default_connection(self) -> Iterator[Piece]:
        """Copy the connection that `duckdb.sql` uses, which no variable need hold.

        A saved state has it only if it has content, because a load replaces the session's own default connection.
        """
        if (default := duckdb.default_connection()) is None:
            return
        self._handles[connections.DEFAULT] = [default]
        try:
            if self._known is not None or connections.has_content(default):
                pickled = self._pickler.dump([default])
                self._records.append((yield from self._send_values([connections.DEFAULT], pickled)))
        except Refusal as refusal:
            self._uncopied[connections.DEFAULT] = str(refusal)

    def _copy_databases(self, held: HeldCheckpoint) -> Generator[Piece, None, connections.HeldConnections]:
        """Dump each open database into a record, including those held by uncopied values and local modules."""
        others = {**held.values, **{name: list(vars(each).values()) for name, each in held.modules.items()}}
        for name, value in others.items():
            if found := connections.handles_in(value):
                self._handles[name] = [*self._handles.get(name, ()), *found]
        kept = connections.HeldConnections(self._handles, self._describer, self._files)
        for database in kept.databases:
            record = database.known_record()
            try:
                if record is None or not self._is_known(record):
                    pickled = self._pickler.dump(pickle.PickleBuffer(database.dump(self._describer)))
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
    """Yield the pieces of a pickle, with empty bytes for those that the host has. Returns the manifest's record."""
    record: dict[str, Any] = {"names": names, "sizes": [], "digests": [], "has_code": pickled.has_code}
    if known is None:
        yield from (("", piece) for piece in pieces(pickled, record["sizes"]))
        return record
    # Each piece is copied to `bytes`, so that no thread can change it between hashing and sending.
    for piece in map(bytes, pieces(pickled, record["sizes"])):
        digest = digest_of(piece)
        record["digests"].append(digest)
        yield digest, b"" if digest in known else piece
        known.add(digest)
    return record
