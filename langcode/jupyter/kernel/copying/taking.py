"""Sending a copy of the variables to the host, a chunk at a time.

A copy is a manifest and some pickles. The manifest's `records` describe the pickles in order: the `names` of
their variables, the `sizes` of their parts, and, for a checkpoint, the `digests` of the pieces that the parts
are cut into. The first two records have no names, and hold what `surroundings.py` captures.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import platform
import time
from collections.abc import Generator, Iterator
from typing import Any

from ..workspace.wire import CHUNK_BYTES
from . import host_file, open_files, settings, surroundings
from .groups import kernel_groups, variables_of
from .pickling import Pickled, Pickling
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


def begin(transfer: str, root: str | None, known: list[str] | None, copy: str | None, **target: Any) -> Any:
    """Start a copy, and answer as `proceed` does.

    `known` has the digests of the pieces that the host has; None asks for all the bytes, without digests.
    `copy` is the name under which the kernel holds its own part of a checkpoint, if it is to.
    """
    kernel_watch().listen(root)
    _transfers[transfer] = _copy(None if known is None else set(known), copy)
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


def _copy(known: set[str] | None, copy: str | None) -> Generator[Piece, None, dict[str, Any]]:
    watch, groups, namespace = kernel_watch(), kernel_groups().current(), get_shell().user_ns
    pickling, records, uncopied = Pickling(namespace, watch.root, is_saved=known is None), [], {}
    lineage, state = watch.clients.lineage(), surroundings.capture(watch.root)
    if known is not None:  # The environment has secrets, which must not get into a saved state.
        state.update(settings=settings.pack(settings.read()), patches=watch.patches.changed())
        open_files.flush_all()
    held = Held(watch, groups) if copy is not None else None
    for each in (state, surroundings.capture_generators()):
        records.append((yield from _send([], pickling.dump(each), known)))
    order, files = {name: index for index, name in enumerate(list(namespace))}, []
    for group in sorted(groups, key=lambda group: min(order.get(name, len(order)) for name in group.ids)):
        record = group.record
        if record is None or known is None or not known.issuperset(record["digests"]):
            names, pickled, reasons = pickling.dump_variables(variables_of(group))
            record = yield from _send(names, pickled, known) if names else _nothing()
            record["uncopied"] = reasons
            files += pickled.files
            if known is not None and not pickled.files:
                group.record = record
            del pickled
        uncopied.update(record["uncopied"])
        if record["names"]:
            records.append({key: value for key, value in record.items() if key != "uncopied"})
    if copy is not None and held is not None:
        held.values, held.files = {name: namespace[name] for name in uncopied if name in namespace}, files
        watch.held[copy] = held
    uncopied = dict(sorted(uncopied.items()))
    return {"python": python_version(), "records": records, "uncopied": uncopied, "lineage": lineage}


def _nothing() -> Generator[Piece, None, dict[str, Any]]:
    yield "", b""
    return {"names": [], "digests": []}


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
