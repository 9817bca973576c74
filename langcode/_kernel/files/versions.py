"""Stores the earlier versions of files that a journal's entries refer to.

A version is stored in one of three ways:

- As a hard link, if the file is about to be removed, renamed or given another mode. That takes no space, and lets the
  very same file come back.
- As a copy, if the file is about to be written.
- Inside its entry, if it is about to be written and is small. That is several times quicker than creating a file.

A parameter called `place` is what `Tree.reach` returned for a path, or the path of a file in the store.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import math
import os
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Union

from .tree import Tree, is_folder, reason_for

_BLOCK_BYTES = 1 << 20
_SMALL_BYTES, _ALL_SMALL_BYTES = 4 << 10, 16 << 20
_INLINE = "="
_SETTLED_SECONDS = 2.1
"""How old a file's time must be before the next write is sure to change it. Some clocks move in two-second steps."""
_NO_LINKS_OR_WAITING = (
    getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
)

Source = Union[int, bytes]
"""A file's content as bytes, or a descriptor to read the content from."""


class Entry(NamedTuple):
    """One version of a file, folder or link. Journals store an entry as a list, so add fields only at the end."""

    mode: int
    size: int
    modified: int
    inode: int
    links: int
    owner: int
    group: int
    changed: int
    """The file's ctime, or 0 if that was so recent that a later change might not alter it."""
    content: str | None = None
    """For a link, its target. For a file, the name of a file in the store, or "=" and the content in base64."""
    attributes: dict[str, str] | None = None
    refusal: str | None = None
    """Why the content could not be stored, or None if it was."""


class VersionStore:
    """The folder in which one journal's versions are stored. The copies in it may take up to `max_bytes`.

    Attributes:
        open_here: Descriptors that this process has open for other purposes, by device and inode. Such a file is read
            through the existing descriptor, because closing a second one would release the process's locks on the
            file, such as SQLite's.
    """

    def __init__(self, folder: str, tree: Tree, max_bytes: int) -> None:
        self.folder, self.max_bytes, self._tree = folder, max_bytes, tree
        self.open_here: dict[tuple[int, int], int] = {}
        self._copies: dict[str, int] = {}  # name: size
        self._links: dict[tuple[int, int], str] = {}  # inode: name
        self._bytes = self._inline_bytes = 0
        os.makedirs(folder, mode=0o700, exist_ok=True)

    def adopt(self, entry: Entry | None) -> None:
        """Take charge of an entry's content that another process has put in the folder."""
        if (
            entry is None
            or entry.content is None
            or not stat.S_ISREG(entry.mode)
            or entry.content in self._copies
        ):
            return
        with contextlib.suppress(OSError):
            status = None if entry.content[0] == _INLINE else os.lstat(self._path_of(entry))
            if status is not None and status.st_ino == entry.inode:
                self._links[inode_of(status)] = entry.content
            else:
                self._count(entry.content, entry.size)

    def _path_of(self, entry: Entry) -> str:
        return os.path.join(self.folder, os.path.basename(entry.content or ""))

    def link_of(self, entry: Entry) -> str | None:
        """Return the path of an entry's content if it is stored as a hard link, or None if it is a copy."""
        if entry.content is None or entry.content in self._copies:
            return None
        place = self._path_of(entry)
        return place if self._links.get(inode_of(os.lstat(place))) == entry.content else None

    @contextlib.contextmanager
    def content_of(self, entry: Entry) -> Iterator[Source]:
        if entry.content is not None and entry.content[0] == _INLINE:
            yield base64.b64decode(entry.content[1:])
        else:
            with self.reading(self._path_of(entry)) as descriptor:
                yield descriptor

    def keep(self, path: str, status: os.stat_result, *, by_copy: bool, max_size: float = math.inf) -> Entry:
        """Store what is at a path, and return its entry. If that fails, the entry's `refusal` says why.

        Pass `by_copy` if the file is about to be written. Otherwise a hard link is tried first. A file of more
        than `max_size` bytes is not stored.
        """
        mode, content, attributes, refusal = status.st_mode, None, None, None
        links = self.count_names(status)
        try:
            place = self._tree.reach(path)
            attributes = attributes_of(place)
            if stat.S_ISREG(mode) and status.st_size > max_size:
                refusal = f"it has more than {max_size:,} bytes"
            elif stat.S_ISREG(mode):
                content = (None if by_copy else self._link(place, status)) or self._copy(
                    place, status, may_inline=True
                )
            elif stat.S_ISLNK(mode):
                content = os.readlink(place)
            elif not (is_folder(status) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                refusal = "it is not an ordinary file"
        except OSError as error:
            refusal = reason_for(error)
        is_settled = os.name != "nt" and time.time() - status.st_ctime > _SETTLED_SECONDS
        changed = status.st_ctime_ns if is_settled else 0
        facts = mode, status.st_size, status.st_mtime_ns, status.st_ino, links, status.st_uid, status.st_gid
        return Entry(*facts, changed, content, attributes, refusal)

    def count_names(self, status: os.stat_result) -> int:
        """Return how many hard links a file has outside the store."""
        return status.st_nlink - (inode_of(status) in self._links)

    def _link(self, place: str, status: os.stat_result) -> str | None:
        """Store a file as a hard link and return the link's name, or return None if it cannot be linked."""
        if inode_of(status) not in self._links:
            name = os.urandom(8).hex()
            try:
                os.link(place, os.path.join(self.folder, name), follow_symlinks=False)
            except (OSError, NotImplementedError):  # The store is on another file system.
                return None
            if inode_of(os.lstat(os.path.join(self.folder, name))) != inode_of(status):
                os.unlink(os.path.join(self.folder, name))
                raise OSError(errno.EAGAIN, "it was replaced while it was being kept")
            self._links[inode_of(status)] = name
        return self._links[inode_of(status)]

    def _copy(self, place: str, status: os.stat_result, *, may_inline: bool = False) -> str:
        """Store a copy of a file, and return the value for `Entry.content`."""
        if self._bytes + status.st_size > self.max_bytes:
            limit = f"{self.max_bytes:,} bytes (FileTracking.max_bytes)"
            raise OSError(errno.EDQUOT, f"the earlier versions of files would take more than {limit}")
        with self.reading(place, status) as source:
            is_small = may_inline and status.st_size <= _SMALL_BYTES and self._inline_bytes < _ALL_SMALL_BYTES
            if is_small and len(data := read_at(source, 0, _SMALL_BYTES + 1)) <= _SMALL_BYTES:
                name = _INLINE + base64.b64encode(data).decode()
            else:
                copy_to_new(source, os.path.join(self.folder, name := os.urandom(8).hex()))
        self._count(name, status.st_size)
        return name

    def _count(self, name: str, size: int) -> None:
        if name not in self._copies:
            self._copies[name] = size
            self._bytes += size
            self._inline_bytes += size if name[0] == _INLINE else 0

    def before_writing(self, status: os.stat_result) -> None:
        """Replace the store's hard link to a file, if any, with a copy. Raises `OSError` if that fails.

        Call this before the file is written, or the write would change the stored version too.
        """
        name = self._links.get(inode_of(status))
        if name is not None:
            linked = os.path.join(self.folder, name)
            copy = self._copy(linked, status)
            os.replace(os.path.join(self.folder, copy), linked)
            self._copies[name] = self._copies.pop(copy)
            del self._links[inode_of(status)]

    @contextlib.contextmanager
    def reading(self, place: str, status: os.stat_result | None = None) -> Iterator[int]:
        """Give a descriptor of an ordinary file for `read_at`. With `status`, one from `open_here` may be used."""
        if status is not None and (borrowed := self._open_descriptor(status)) is not None:
            yield borrowed
            return
        descriptor = open_file(place, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _open_descriptor(self, status: os.stat_result) -> int | None:
        # On Windows, closing a second descriptor does not release locks, so a new one is safe.
        descriptor = None if os.name == "nt" else self.open_here.get(inode_of(status))
        with contextlib.suppress(OSError):  # The descriptor has been closed since, or cannot be read from.
            if descriptor is not None and os.path.samestat(os.fstat(descriptor), status):
                read_at(descriptor, 0, 1)
                return descriptor
        return None

    def has_content(self, path: str, status: os.stat_result | None, entry: Entry | None) -> bool:
        """Whether a path has the entry's type and content, whatever its permissions and times."""
        if entry is None or status is None:
            return entry is None and status is None
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(entry.mode):
            return False
        if stat.S_ISLNK(entry.mode):
            return os.readlink(self._tree.reach(path)) == entry.content
        if not stat.S_ISREG(entry.mode):
            return True
        if status.st_size != entry.size:
            return False
        is_same_file = (status.st_ino, status.st_mtime_ns) == (entry.inode, entry.modified)
        if is_same_file and (
            status.st_ctime_ns == entry.changed or self._links.get(inode_of(status), "") == entry.content
        ):
            return True
        if entry.content is None:
            return False
        with self.reading(self._tree.reach(path), status) as new, self.content_of(entry) as old:
            offsets = range(0, entry.size, _BLOCK_BYTES)
            return all(read_at(new, offset) == read_at(old, offset) for offset in offsets)

    def can_stay(self, path: str, status: os.stat_result | None, entry: Entry | None) -> bool:
        """Whether a path has the entry's content, and has not become a hard link to some other file."""
        is_file = entry is not None and status is not None and not stat.S_ISDIR(status.st_mode)
        if (
            is_file
            and entry
            and status
            and status.st_ino != entry.inode
            and self.count_names(status) > entry.links
        ):
            return False
        return self.has_content(path, status, entry)

    def is_same(self, path: str, status: os.stat_result | None, entry: Entry | None) -> bool:
        """Whether a path matches the entry in everything but its times."""
        if entry is not None and status is not None:
            facts = status.st_mode, status.st_uid, status.st_gid, attributes_of(self._tree.reach(path))
            if facts != (entry.mode, entry.owner, entry.group, entry.attributes):
                return False
        return self.can_stay(path, status, entry)

    def keep_only(self, needed: Collection[str | None]) -> None:
        """Delete every stored content whose name is not in `needed`."""
        copies, self._copies, self._bytes, self._inline_bytes = self._copies, {}, 0, 0
        for name in copies.keys() & needed:
            self._count(name, copies[name])
        unneeded = [name for name in copies.keys() - self._copies.keys() if name[0] != _INLINE]
        unneeded += [self._links.pop(key) for key, name in list(self._links.items()) if name not in needed]
        for name in unneeded:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.folder, name))


def inode_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def attributes_of(place: str) -> dict[str, str] | None:
    """Return a path's extended attributes in hexadecimal, or None. Access lists count, and security labels do not."""
    if sys.platform != "linux":
        return None
    try:
        names = [name for name in os.listxattr(place, follow_symlinks=False) if name[:9] != "security."]
        return {name: os.getxattr(place, name, follow_symlinks=False).hex() for name in names} or None
    except OSError:
        return None


def open_file(place: str, flags: int) -> int:
    """Open an ordinary file. A link in its place is not followed, and a named pipe does not block."""
    descriptor = os.open(place, flags | _NO_LINKS_OR_WAITING, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not an ordinary file")
    return descriptor


def read_at(source: Source, offset: int, size: int = _BLOCK_BYTES) -> bytes:
    if isinstance(source, bytes):
        return source[offset : offset + size]
    if sys.platform == "win32":
        os.lseek(source, offset, os.SEEK_SET)
        return os.read(source, size)
    return os.pread(source, size, offset)


def copy_to_new(source: Source, place: str) -> None:
    """Create a file with the source's content. If that fails, no file is left."""
    target = open_file(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        try:
            if isinstance(source, bytes) or not _clone(source, target):
                copy_content(source, target)
        finally:
            os.close(target)
    except BaseException:
        os.unlink(place)
        raise


def _clone(source: int, target: int) -> bool:
    """Try to make the target share the source's blocks, as Btrfs and XFS can. Returns whether that worked."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.ioctl(target, 0x40049409, source)  # FICLONE
            return True
    return False


def copy_content(source: Source, target: int, after_block: Callable[[], object] = lambda: None) -> None:
    """Overwrite the target with the source's content. Bytes that are appended to the source meanwhile are ignored."""
    size, offset = len(source) if isinstance(source, bytes) else os.fstat(source).st_size, 0
    os.lseek(target, 0, os.SEEK_SET)
    while offset < size and (block := read_at(source, offset, min(size - offset, _BLOCK_BYTES))):
        offset += os.write(target, block)
        after_block()
    os.ftruncate(target, offset)
