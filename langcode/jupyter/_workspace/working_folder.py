"""Reads, writes, deletes and lists the files in a kernel's working folder, for `jupyter.files`.

Only the kernel opens those files (`_kernel/transfer/file_access.py`), with its own rights. The host opens nothing
but the paths that its own caller names, so a link that a cell has made cannot lead the host to another file.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from langcode._kernel.transfer.wire import CHUNK_BYTES, Refusal, explain
from langcode._support.files import replacing
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user
from langcode.errors import UsageError, UsageTypeError
from langcode.jupyter._workspace.records import FileInfo
from langcode.jupyter._workspace.transfer import KernelAccess, failing_to, transferring

StrPath = str | os.PathLike[str]
Content = bytes | bytearray | memoryview | str | os.PathLike[str] | IO[bytes]

_LAST_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def _text_of(path: StrPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"A path is a string or a Path, not {type(path).__name__}.")
    text = path.as_posix() if isinstance(path, Path) else os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path: a path cannot be empty or hold a NUL character.")
    return text


def _opened(data: Content) -> contextlib.AbstractContextManager[IO[bytes]]:
    if isinstance(data, os.PathLike):
        return open(data, "rb")
    if isinstance(data, str):
        try:
            return io.BytesIO(data.encode())
        except UnicodeEncodeError as error:
            raise UsageError(f"The text cannot be written as UTF-8: {error}.") from None
    if isinstance(data, bytes | bytearray | memoryview):
        return io.BytesIO(data)
    if hasattr(data, "read") and not isinstance(data, io.TextIOBase):
        return contextlib.nullcontext(data)
    raise UsageTypeError(
        f"A file's content is bytes, text, a Path or a file opened in binary mode, not {type(data).__name__}."
    )


def _next_chunk(source: IO[bytes]) -> bytes:
    try:
        return bytes(memoryview(source.read(CHUNK_BYTES)))
    except (ValueError, TypeError) as error:  # The file is closed, or its `read` returns text.
        raise Refusal(f"its source gives no bytes ({explain(error)})") from error


async def write(kernels: KernelAccess, path: StrPath, data: Content) -> None:
    """Upload a file. The next chunk is read ahead, so that the kernel can be told which chunk is the last."""
    path = _text_of(path)
    if path.endswith("/"):
        raise UsageError(f"{path!r} names a folder. Add the file's name.")
    in_kernel, root = kernel_side.transfer.file_access, (await kernels.ready()).folder
    with failing_to(f"write {path!r}"), await call_user(_opened, data) as source:
        async with transferring(
            kernels, lambda name: KernelCall(in_kernel.abandon_upload, root, path, name)
        ) as transfer:
            offset, chunk = 0, await call_user(_next_chunk, source)
            while True:
                following = await call_user(_next_chunk, source)
                await transfer.call(
                    KernelCall(
                        in_kernel.upload, root, path, transfer.id, offset, more=bool(following), chunk=chunk
                    )
                )
                if not following:
                    return
                offset, chunk = offset + len(chunk), following


async def read(kernels: KernelAccess, path: StrPath, max_bytes: int) -> bytes:
    path, content = _text_of(path), io.BytesIO()
    with failing_to(f"read {path!r}"):
        await _copy(kernels, path, content.write, max_bytes)
    return content.getvalue()


async def download(kernels: KernelAccess, path: StrPath, destination: StrPath, max_bytes: int) -> Path:
    path, target = _text_of(path), Path(_text_of(destination))
    if target.is_dir():
        raise UsageError(f"The destination {str(target)!r} is a folder. Add the file's name.")
    with failing_to(f"download {path!r}"), replacing(target) as file:
        await _copy(kernels, path, file.write, max_bytes)
    return target


async def _copy(kernels: KernelAccess, path: str, keep: Callable[[bytes], object], max_bytes: int) -> None:
    """Pass each chunk of a file to `keep`. Raises `Refusal` if the file is too large, or changes meanwhile."""
    if not isinstance(max_bytes, int | float) or not max_bytes >= 0:
        raise UsageError(f"max_bytes is a number of bytes, not {max_bytes!r}.")
    in_kernel, root = kernel_side.transfer.file_access, (await kernels.ready()).folder
    async with transferring(kernels) as transfer:
        version, chunk = await transfer.call(KernelCall(in_kernel.download, root, path, offset=0))
        size, offset, current = version[2], 0, version
        if size is None or size < 0:
            raise ValueError(f"{size!r} is not a file's size.")
        if size > max_bytes:
            raise Refusal(f"it has {size:,} bytes, over max_bytes ({max_bytes:,})")
        while current == version and len(chunk) >= min(size - offset, CHUNK_BYTES):
            await call_user(keep, chunk[: size - offset])
            offset += len(chunk)
            if offset >= size:
                return
            current, chunk = await transfer.call(KernelCall(in_kernel.download, root, path, offset=offset))
        raise Refusal("it changed while it was being read")


async def delete(kernels: KernelAccess, path: StrPath) -> None:
    path = _text_of(path)
    with failing_to(f"delete {path!r}"):
        root = (await kernels.ready()).folder
        await kernels.call(KernelCall(kernel_side.transfer.file_access.delete, root, path))


async def list_files(kernels: KernelAccess, folder: StrPath, hidden: bool) -> list[FileInfo]:
    folder = _text_of(folder)
    with failing_to(f"list {folder!r}"):
        root = (await kernels.ready()).folder
        rows = await kernels.call(
            KernelCall(kernel_side.transfer.file_access.list_files, root, folder, hidden)
        )
        return await call_user(_listing, rows)


async def changed(
    kernels: KernelAccess, since: Collection[FileInfo], folder: StrPath, hidden: bool
) -> list[FileInfo]:
    if not isinstance(since, Collection) or not all(isinstance(file, FileInfo) for file in since):
        raise UsageTypeError("since takes what files.list() returned before the cell.")
    before = set(since)
    return [file for file in await list_files(kernels, folder, hidden) if file not in before]


def _listing(rows: Any) -> list[FileInfo]:
    """Check the kernel's descriptions of files, and turn them into `FileInfo` objects, sorted by path."""
    files = []
    for path, _, size, seconds, stamp in sorted(rows):
        # Callers join these paths to folders on the host, so a path such as "../x" must not get through.
        parts = set(str.split(path.replace("\\", "/") if os.name == "nt" else path, "/"))
        if parts & {"", ".", ".."} or "\0" in path or os.path.splitdrive(path)[0] or size < 0:
            raise ValueError(f"{path!r} is not a file in the working folder.")
        modified = datetime.fromtimestamp(min(max(seconds, 0), _LAST_TIMESTAMP), UTC)
        files.append(FileInfo(path, int(size), modified, str(stamp)))
    return files
