"""A session's variables in a file.

The file is a ZIP archive without compression, whose checksums show damage. `manifest.json` has the format's type
and version beside the fields of `Manifest`, and `data` has the parts of all its records, one after another.
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator

from langcode._concurrency import call_user
from langcode._files import replacing
from langcode._stored import read_record
from langcode.errors import DataError, UsageError, UsageTypeError
from langcode.jupyter.checkpoints.copied import _transfer
from langcode.jupyter.checkpoints.copied._manifest import Manifest, Record
from langcode.jupyter.kernel.workspace.wire import CHUNK_BYTES, Refusal
from langcode.jupyter.workspace._requests import Session, failing_to

_TYPE, _VERSION = "langcode.state", 1
_MANIFEST, _DATA = "manifest.json", "data"
_MAX_MANIFEST_BYTES = 256 << 20


def _checked(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"A path is a string or a Path, not {type(path).__name__}.")
    text = os.path.expanduser(os.fsdecode(path))
    if not text or "\0" in text or (os.path.exists(text) and not os.path.isfile(text)):
        raise UsageError(f"{text!r} is not the path of a file.")
    return text


async def save(session: Session, path: str | os.PathLike[str]) -> dict[str, str]:
    """Write the kernel's variables to a file on the host. A failure leaves an earlier file whole.

    Returns:
        The names that were left out, with the reasons.

    Raises:
        WorkspaceError: The file cannot be written.
    """
    path = _checked(path)
    with failing_to(f"save to {path!r}"), replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_DATA, "w", force_zip64=True) as data:
            manifest = await _transfer.take(session, lambda _, chunk: data.write(chunk))
        if archive.getinfo(_DATA).file_size != manifest.size:
            raise ValueError("The manifest does not describe the bytes that arrived.")
        fields = {"type": _TYPE, "version": _VERSION} | manifest.to_json()
        archive.writestr(_MANIFEST, json.dumps(fields))
    return manifest.uncopied


async def load(session: Session, path: str | os.PathLike[str]) -> dict[str, str]:
    """Set the variables that a file holds. The kernel's other variables stay.

    Returns:
        The names that were left out of the file, or that could not be rebuilt, with the reasons.

    Raises:
        DataError: The file cannot be read, is damaged, or is from an incompatible Python or a later langcode.
            The kernel is then as it was.
    """
    path = _checked(path)
    with _reading(path):
        archive = await call_user(zipfile.ZipFile, path)

    def read(_: list[Record]) -> Iterator[bytes]:
        with _reading(path), archive.open(_DATA) as data:
            while chunk := data.read(CHUNK_BYTES):
                yield chunk

    with archive, failing_to(f"load {path!r}"):
        with _reading(path):
            manifest = await call_user(_read_manifest, archive)
        try:
            return await _transfer.put(session, manifest, read)
        except Refusal as refusal:
            raise DataError(f"Cannot load {path!r}: {refusal}.") from None


def _read_manifest(archive: zipfile.ZipFile) -> Manifest:
    with archive.open(_MANIFEST) as file:
        manifest = Manifest.from_json(read_record(file.read(_MAX_MANIFEST_BYTES), _TYPE, _VERSION))
    if not archive.getinfo(_DATA).file_size == manifest.size <= _transfer.MAX_COPY_BYTES:
        raise ValueError("The manifest does not describe the data.")
    return manifest


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"Cannot load {path!r}: {error.strerror}.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
        RuntimeError,
    ) as error:
        raise DataError(
            f"Cannot load {path!r}: it is damaged, or is not a file that save() wrote."
        ) from error
