"""Putting a copy of the variables back. `taking.py` describes its manifest.

The host calls `begin`, then `proceed` until it learns which pickles are needed, `receive` or `read` for their
bytes, and `proceed` again until the end. Nothing changes in the kernel before all the bytes have arrived.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Generator, Iterator
from importlib import import_module
from itertools import zip_longest
from typing import Any

from ..workspace.wire import Refusal
from . import host_file, rebuilding, surroundings
from .groups import kernel_groups, variables_of
from .mentions import EVERYTHING
from .pickling import MAX_SECONDS, Pickling, reason_for
from .taking import STEP_SECONDS, digest_of, held, pieces, python_version
from .variables import get_shell, provided, user_variables
from .watchdog import Overdue, watchdog

_HUGE_BYTES = 4 << 20
_READ_BYTES = 1 << 18
"""Few enough to stay in the processor's cache."""

Record = dict[str, Any]


class _Arrival:
    """The bytes of one record. Each buffer is filled in the memory that its array will use."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.stream: deque[bytes] = deque()
        self.buffers: list[Any] = []

    def fill(self, chunk: memoryview) -> Generator[None, memoryview, memoryview]:
        """Is sent further chunks until it is whole, and returns what is left of the last one."""
        for index, size in enumerate(self.record["sizes"]):
            if index:
                self.buffers.append(_allocate(size))
            filled = 0
            while filled < size:
                chunk = chunk or (yield)
                taken, chunk = chunk[: size - filled], chunk[size - filled :]
                if index:
                    memoryview(self.buffers[-1])[filled : filled + len(taken)] = taken
                else:
                    self.stream.append(bytes(taken))
                filled += len(taken)
        return chunk

    def load(self) -> Any:
        """Raises `Refusal` if the values cannot be rebuilt."""
        try:
            with watchdog.limit(MAX_SECONDS):
                return rebuilding.load(self.stream, self.buffers)
        except Overdue:
            raise Refusal(f"rebuilding it takes more than {MAX_SECONDS} s") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise Refusal(f"it could not be rebuilt ({reason_for(error)})") from None


def _allocate(size: int) -> Any:
    if size >= _HUGE_BYTES:
        with contextlib.suppress(ImportError):  # NumPy asks for huge pages, which fill several times faster.
            return import_module("numpy").empty(size, "u1")
    return bytearray(size)


class _Restore:
    def __init__(self, manifest: dict[str, Any], root: str | None, copy: str | None) -> None:
        self._records: list[Record] = manifest["records"]
        self._uncopied: dict[str, str] = manifest["uncopied"]
        self._root, self._copy, self._namespace = root, copy, get_shell().user_ns
        self._arrivals: list[_Arrival] = []
        self.steps = self._run()
        self.filling = self._fill()

    def _run(self) -> Iterator[dict[str, Any] | None]:
        """Yields None after each piece of work, and an answer when it has one for the host."""
        unchanged: set[int] = set()
        if self._copy is not None:
            yield from self._find_unchanged(unchanged)
        needed = [index for index in range(len(self._records)) if index not in unchanged]
        self._arrivals = [_Arrival(self._records[index]) for index in needed]
        next(self.filling)
        yield {"needed": needed}
        # Unpickling changes classes in place, and the restore may be interrupted.
        kernel_groups().mentions.names.update(*(each.record["names"] for each in self._arrivals))
        values: dict[str, Any] = {}
        state, missing = self._arrivals[0].load(), {}
        surroundings.prepare(state, self._root)
        for arrival in self._arrivals[2:]:
            try:
                values.update(zip(arrival.record["names"], arrival.load()))
            except Refusal as refusal:
                missing.update(dict.fromkeys(arrival.record["names"], str(refusal)))
            yield None
        with contextlib.suppress(Exception):  # The library is not installed here.
            surroundings.set_generators(state, {})
            surroundings.set_generators(state, self._arrivals[1].load())
        self._arrivals = []
        values.update(held.get(self._copy or "", {}))
        missing.update({name: why for name, why in self._uncopied.items() if name not in values})
        self._bind(values, missing)
        yield {"missing": missing}

    def _fill(self) -> Generator[None, memoryview, None]:
        rest = memoryview(b"")
        for arrival in self._arrivals:
            rest = yield from arrival.fill(rest)
        yield

    def _find_unchanged(self, unchanged: set[int]) -> Iterator[None]:
        """Variables that are still as they were stay the very same objects, and cost no transfer."""
        indexes = {tuple(record["names"]): index for index, record in enumerate(self._records)}
        copied, pickling = set().union(*indexes), Pickling(self._namespace)
        for group in kernel_groups().current():
            names = [name for name in variables_of(group) if name in copied]
            if not names or tuple(names) not in indexes:
                continue
            index = indexes[tuple(names)]
            wanted = self._records[index]
            if group.record is not None and group.record["names"] == names:
                unchanged.update([index] * (group.record["digests"] == wanted["digests"]))
                continue
            with contextlib.suppress(Refusal, KeyError):
                pickled = pickling.dump([self._namespace[name] for name in names])
                for found, digest in zip_longest(map(digest_of, pieces(pickled, [])), wanted["digests"]):
                    if found != digest:
                        break
                    yield None
                else:
                    unchanged.add(index)
            yield None

    def _bind(self, values: dict[str, Any], missing: dict[str, str]) -> None:
        namespace, groups = self._namespace, kernel_groups()
        namespace.update(values)
        values.clear()
        if self._copy is None:
            groups.mentions.names.add(EVERYTHING)
            return
        hidden = provided(namespace)
        wanted = set(self._uncopied).union(*(record["names"] for record in self._records))
        for name in user_variables(namespace).keys() - (wanted - (missing.keys() & self._uncopied.keys())):
            if name in hidden:
                namespace[name] = hidden[name]
            else:
                del namespace[name]
        records = {
            tuple(each["names"]): each for each in self._records[2:] if each["names"][0] not in missing
        }
        for group in groups.current():
            if record := records.get(tuple(variables_of(group))):
                group.record = {**record, "uncopied": {}}


_transfers: dict[str, _Restore] = {}


def begin(transfer: str, manifest: dict[str, Any], root: str | None, copy: str | None) -> Any:
    """Start, and answer as `proceed` does. Without the name of a `copy`, other variables are left alone."""
    ours, theirs = python_version(), manifest["python"]
    if ours["bytecode"] != theirs["bytecode"] and any(record["has_code"] for record in manifest["records"]):
        raise Refusal(
            f"its functions and classes were compiled by {theirs['name']}, and this kernel runs {ours['name']}. "
            "Use a kernel with that version of Python"
        )
    kernel_groups().mentions.listen()
    _transfers[transfer] = _Restore(manifest, root, copy)
    return proceed(transfer)


def proceed(transfer: str) -> dict[str, Any] | None:
    """Work for a while. Gives None, or the indexes of the `needed` records, or at the end what is `missing`."""
    answer, deadline = None, time.monotonic() + STEP_SECONDS
    with watchdog.running():
        while answer is None and time.monotonic() < deadline:
            answer = next(_transfers[transfer].steps)
    if answer is not None and "missing" in answer:
        abandon(transfer)
    return answer


def receive(transfer: str, chunk: bytes) -> None:
    """Take the next bytes of the needed records."""
    _transfers[transfer].filling.send(memoryview(chunk))


def read(transfer: str, file: dict[str, Any], offset: int, size: int) -> bool:
    """Take the next bytes straight from the host's file. Says whether the kernel could open it."""
    if (opened := host_file.open_at(file, "rb", offset)) is None:
        return False
    with opened, memoryview(bytearray(_READ_BYTES)) as block:
        while size:
            if not (count := opened.readinto(block[:size])):
                raise Refusal("it was cut short while it was being read")
            _transfers[transfer].filling.send(block[:count])
            size -= count
    return True


def abandon(transfer: str) -> None:
    """Let go of what has arrived."""
    if restore := _transfers.pop(transfer, None):
        del restore.steps, restore.filling  # They refer back to it, and would wait for the garbage collector.
