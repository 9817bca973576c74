"""Saves a session's variables to a file, and loads them from one.

The file has four parts: a header line, the bytes of all the records, the manifest as JSON, and a footer with the
manifest's length and checksum. `docs/saving.md` has the details.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from langcode._kernel.transfer.wire import CHUNK_BYTES, Refusal
from langcode._support.files import replacing
from langcode._support.kernel_calls import KernelCall, KernelCallError, kernel_side
from langcode._support.loops import call_user
from langcode._support.records import read_record
from langcode.errors import DataError, UsageError, UsageTypeError
from langcode.jupyter._checkpoints.copied import exchange
from langcode.jupyter._checkpoints.copied.exchange import Manifest
from langcode.jupyter._workspace.transfer import KernelAccess, Transfer, failing_to

_TYPE, _VERSION = "langcode.state", 2
_HEADER = b"langcode state\n"
_FOOTER = struct.Struct("<QI")
_STEP_BYTES = 256 << 20
"""The most that a kernel reads from the file in one request."""
_MAX_MANIFEST_BYTES = 256 << 20
_DAMAGED = "it is damaged or incomplete"


def _checked_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"A path is a string or a Path, not {type(path).__name__}.")
    text = os.path.expanduser(os.fsdecode(path))
    if not text or "\0" in text or (os.path.exists(text) and not os.path.isfile(text)):
        raise UsageError(f"{text!r} is not the path of a file. Pass a path such as 'work.state'.")
    return text


async def save(session: KernelAccess, path: str | os.PathLike[str]) -> dict[str, str]:
    """Write the kernel's variables to a file on the host. If that fails, any earlier file at the path is intact.

    Returns:
        The variables that were left out, wholly or in part, with the reasons.

    Raises:
        WorkspaceError: If the file cannot be written.
    """
    path = _checked_path(path)
    with (
        failing_to(f"save to {path!r}"),
        replacing(path) as file,
        open(file.name, "rb", buffering=0) as written,
    ):
        file.write(_HEADER)
        checksum = 0

        def store_batch(batch: exchange.Batch) -> None:
            nonlocal checksum
            written.seek(file.tell())
            checksum = zlib.crc32(batch.chunk, _checksum(written, batch.written, checksum))
            file.seek(batch.written, os.SEEK_CUR)
            file.write(batch.chunk)

        manifest = await exchange.take(session, store_batch, file=file)
        if file.tell() != len(_HEADER) + manifest.size:
            raise ValueError("The manifest does not describe the bytes that arrived.")
        text = json.dumps(
            {"type": _TYPE, "version": _VERSION, "checksum": checksum} | manifest.to_json()
        ).encode()
        file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
        file.truncate()
    return manifest.partial | manifest.uncopied


async def load(session: KernelAccess, path: str | os.PathLike[str]) -> dict[str, str]:
    """Set the variables that a saved state has. The kernel's other variables stay.

    Returns:
        The variables that were left out of the file, or that could not be rebuilt, with the reasons.

    Raises:
        DataError: If the file cannot be read, is damaged, or is from an incompatible Python or a later langcode.
            The kernel is then unchanged.
    """
    path = _checked_path(path)
    with contextlib.ExitStack() as stack, failing_to(f"load {path!r}"):
        with _reading(path):
            file = stack.enter_context(open(path, "rb"))
            manifest, checksum = await call_user(_read_manifest, file)

        async def deliver(transfer: Transfer, needed: list[int]) -> None:
            if len(needed) == len(manifest.records):
                await _deliver_all(session, transfer, file, manifest.size, checksum)
            else:
                await exchange.send(transfer, _read_records(file, manifest, needed))

        try:
            return dict((await exchange.put(session, manifest, deliver, "load")).missing)
        except Refusal as refusal:
            raise DataError(f"Cannot load {path!r}: {refusal}.") from None
        except KernelCallError as error:
            raise DataError(f"Cannot load {path!r}: {error.reason}.") from None


async def _deliver_all(
    session: KernelAccess, transfer: Transfer, file: BinaryIO, size: int, checksum: int
) -> None:
    """Get all the records to the kernel, and verify their checksum. The kernel reads the file itself if it can.

    The kernel unpickles nothing until this has returned, so it never uses damaged bytes.
    """
    source, start = await exchange.locate_for_kernel(session, file), len(_HEADER)

    async def kernel_reads(offset: int, count: int) -> bool:
        return source is not None and bool(
            await transfer.call(
                KernelCall(kernel_side.copying.restoring.read, transfer.id, source, start + offset, count)
            )
        )

    def chunks() -> Iterator[bytes]:
        found = 0
        for offset in range(0, size, CHUNK_BYTES):
            if not (chunk := file.read(min(CHUNK_BYTES, size - offset))):
                break
            yield chunk
            found = zlib.crc32(chunk, found)
        check(found)

    def check(found: int) -> None:
        if found != checksum:
            raise Refusal(_DAMAGED)

    file.seek(start)
    if not await kernel_reads(0, 0):
        await exchange.send(transfer, chunks())
        return
    async with exchange.DiskWorker() as disk:
        disk.start(_checksum, file, size, 0)
        for offset in range(0, size, _STEP_BYTES):
            if not await kernel_reads(offset, min(_STEP_BYTES, size - offset)):
                raise Refusal("it was replaced while it was being read")
        check(await disk.result())


def _read_records(file: BinaryIO, manifest: Manifest, indexes: list[int]) -> Iterator[bytes]:
    """Yield the bytes of some records for a second delivery. The first delivery has verified their checksum."""
    starts = list(itertools.accumulate((sum(each.sizes) for each in manifest.records), initial=len(_HEADER)))
    for index in indexes:
        for offset in range(file.seek(starts[index]), starts[index + 1], CHUNK_BYTES):
            yield file.read(min(CHUNK_BYTES, starts[index + 1] - offset))


def _checksum(file: Any, size: int, checksum: int) -> int:
    """Continue a CRC-32 over the next `size` bytes of a file."""
    block = memoryview(bytearray(min(size, 1 << 20)))
    while size and (count := file.readinto(block[:size])):
        size, checksum = size - count, zlib.crc32(block[:count], checksum)
    return checksum


def left_out_of(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the variables that `save` could not put in this file, with the reasons. May raise `DataError`."""
    with _reading(path := _checked_path(path)), open(path, "rb") as file:
        return _read_manifest(file)[0].uncopied


def _read_manifest(file: BinaryIO) -> tuple[Manifest, int]:
    """Return a saved state's manifest, and the checksum that its records should have."""
    if file.read(len(_HEADER)) != _HEADER:
        raise Refusal("it is not a file that save() wrote")
    end = file.seek(-_FOOTER.size, os.SEEK_END)
    length, checksum = _FOOTER.unpack(file.read())
    start = file.seek(max(end - min(length, _MAX_MANIFEST_BYTES), 0))
    if zlib.crc32(text := file.read(end - start)) != checksum:
        raise Refusal(_DAMAGED)
    record = read_record(text, _TYPE, _VERSION)
    manifest = Manifest.from_json(record)
    if not start - len(_HEADER) == manifest.size <= exchange.MAX_COPY_BYTES:
        raise Refusal(_DAMAGED)
    return manifest, record["checksum"]


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Turn a failure to read or parse a saved state into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except (OSError, Refusal) as error:
        raise DataError(f"Cannot load {path!r}: {getattr(error, 'strerror', error)}.") from None
    except (LookupError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f"Cannot load {path!r}: {_DAMAGED}.") from error
