"""Restores a copy, or loads a saved state, in the kernel. `taking.py` describes the manifest.

The work is spread over several requests, so that none runs into the host's timeout:

1. The host calls `begin`, and then `proceed` until the answer says which records are `needed`.
2. It delivers their bytes with `receive`, or has the kernel `read` them from a file. No variable changes before
   all the bytes have arrived.
3. It calls `proceed` until the answer is the report.

Unpickling frees the bytes as it goes. So if a record fails to load, the kernel asks for it a second time in order
to salvage it, and steps 2 and 3 are repeated.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from importlib import import_module
from itertools import zip_longest
from typing import Any, TypedDict

from ..introspection import get_shell, is_a, library_class, provided, user_variables
from ..reachability import EVERYTHING, inert_arguments
from ..time_limits import Overdue, time_limits
from ..transfer.wire import Refusal
from . import connections, open_files, rebuilding, settings
from .connections import HeldDatabase
from .groups import kernel_groups, variables_of
from .holding import HeldCheckpoint, kernel_tracker
from .pickling import MAX_SECONDS, VariablePickler, could_not_rebuild
from .preparing import left_open
from .salvaging import salvage
from .taking import STEP_SECONDS, HostFile, digest_of, open_host_file, pieces, python_version

_MAX_LISTED = 8
"""How many things one sentence of the report names."""
_STILL_RUNNING = "These were started, and are still running"
_READ_BYTES = 1 << 18
"""How much of a file is read at a time. A block of this size stays in the processor's cache."""
_HUGE_BYTES = 4 << 20

Record = dict[str, Any]
"""One entry of the manifest's `records`."""


class RestoreProgress(TypedDict, total=False):
    """An answer to the host. It has either `needed` alone, or the other three keys, which are the final report.

    Attributes:
        needed: The indexes of the records whose bytes the host is to deliver, in this order.
        missing: The variables that could not be restored, with the reasons.
        uncopied: The variables that were not copied and that cells may have changed since, with the reasons.
        remaining: A sentence for each other thing that was not undone.
    """

    needed: list[int]
    missing: dict[str, str]
    uncopied: dict[str, str]
    remaining: list[str]


_transfers: dict[str, _VariableRestore] = {}


@inert_arguments
def begin(
    transfer: str,
    manifest: dict[str, Any],
    root: str | None,
    copy: str | None,
    purpose: rebuilding.Purpose,
    is_attached: bool,
    shared: list[str],
) -> RestoreProgress | None:
    """Start a restore or a load, and answer as `proceed` does.

    Args:
        transfer: The name by which later calls refer to this restore.
        manifest: The manifest of the copy or the saved state.
        root: The session's folder, if the host knows it.
        copy: The copy's name. None for a saved state, which leaves the kernel's other variables alone.
        purpose: See `UnpicklingContext`.
        is_attached: Whether the kernel belongs to someone else, such as the user of a notebook.
        shared: The paths of databases that a process outside the cells may have written.

    Raises:
        Refusal: If the bytecode is for another version of Python, or another client's cell would be undone.
    """
    ours, theirs = python_version(), manifest["python"]
    if ours["bytecode"] != theirs["bytecode"] and any(record["has_code"] for record in manifest["records"]):
        raise Refusal(
            f"its functions and classes were compiled by {theirs['name']}, and this kernel runs {ours['name']}. "
            "Use a kernel with that version of Python"
        )
    kernel_tracker().begin_request(root)
    _transfers[transfer] = _VariableRestore(manifest, copy, purpose, is_attached, shared)
    return proceed(transfer)


@inert_arguments
def proceed(transfer: str) -> RestoreProgress | None:
    """Work for about a second. Returns None if there is nothing to tell the host yet."""
    answer, deadline = None, time.monotonic() + STEP_SECONDS
    _transfers[transfer].check()
    with time_limits.enforced():
        while answer is None and time.monotonic() < deadline:
            answer = next(_transfers[transfer].steps)
    if answer is not None and "missing" in answer:
        abandon(transfer)
    return answer


@inert_arguments
def receive(transfer: str, chunk: bytes) -> None:
    """Take the next bytes of the needed records."""
    _transfers[transfer].filling.send(memoryview(chunk))


@inert_arguments
def read(transfer: str, file: HostFile, offset: int, size: int) -> bool:
    """Read the next bytes of the needed records from the host's file. Returns False if the kernel cannot open it."""
    if (opened := open_host_file(file, "rb", offset)) is None:
        return False
    with opened, memoryview(bytearray(_READ_BYTES)) as block:
        while size:
            if not (count := opened.readinto(block[:size])):
                raise Refusal("it was cut short while it was being read")
            _transfers[transfer].filling.send(block[:count])
            size -= count
    return True


@inert_arguments
def abandon(transfer: str) -> None:
    """Forget a restore, and free the bytes that have arrived for it."""
    if restore := _transfers.pop(transfer, None):
        # The generators refer back to the restore, so its memory would otherwise wait for the garbage collector.
        del restore.steps, restore.filling


class _VariableRestore:
    """One restore or load that is in progress.

    Attributes:
        steps: The work, as a generator that `proceed` advances.
        filling: The generator to send arriving bytes to.
    """

    def __init__(
        self,
        manifest: dict[str, Any],
        copy: str | None,
        purpose: rebuilding.Purpose,
        is_attached: bool,
        shared: list[str],
    ) -> None:
        self._records: list[Record] = manifest["records"]
        self._uncopied: dict[str, str] = manifest["uncopied"]
        self._lineage, self._is_attached = manifest["lineage"], is_attached
        self._copy, self._namespace, self._tracker = copy, get_shell().user_ns, kernel_tracker()
        self._held = self._tracker.held.get(copy or "")
        self._context = rebuilding.UnpicklingContext(self._tracker.root, purpose)
        self._connections, self._shared = self._held.connections if self._held else None, shared
        self._incoming: list[IncomingRecord] = []
        self._partial: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._missing: dict[str, str] = {}
        self.steps = self._run()
        self.filling = self._fill()

    def check(self) -> None:
        """Raise `Refusal` if another client has run a cell, which can happen between any two of our requests.

        A load undoes nothing, and so is not checked.
        """
        if self._copy is not None:
            self._tracker.clients.check(self._lineage, self._is_attached)

    def _run(self) -> Iterator[RestoreProgress | None]:
        """Do the whole restore. Yields the answers for the host, and None wherever the request may end."""
        self._context.handles = self._connections.still_open() if self._connections else {}
        unchanged: set[int] = set()
        if self._copy is not None:
            yield from self._find_unchanged(unchanged)
        groups = [
            index for index, each in enumerate(self._records) if each["names"] and index not in unchanged
        ]
        databases = self._connections.changed() if self._connections else []
        dumps = [each.record for each in databases if each.record is not None]
        yield self._ask_for([0, 1, *groups, *dumps])
        # These variables count as changed from now on, even if the restore is interrupted: unpickling changes
        # existing classes in place.
        kernel_groups().listener.names.update(*(each.record["names"] for each in self._incoming))
        state, generators = self._incoming[0].load(self._context), self._incoming[1]
        contents = dict(zip(dumps, self._incoming[2 + len(groups) :]))
        sys.modules.update(self._held.modules if self._held else {})
        settings.prepare_for_imports(state, self._context.root)
        failed: list[int] = []
        yield from self._load(groups, failed)
        self._incoming = []
        if failed:
            yield self._ask_for(failed)
            yield from self._salvage()
        self._bind()  # From here on nothing yields, so no other client's cell can come in between.
        remaining = self._put_process_back(state) if self._copy is not None else []
        remaining += self._put_databases_back(databases, contents)
        self._load_again()
        with contextlib.suppress(Exception):  # This kernel may lack NumPy or PyTorch.
            settings.set_generators(state, {})
            settings.set_generators(state, generators.load(self._context))
        self._cache_records()
        yield self._report(remaining)

    def _report(self, remaining: list[str]) -> RestoreProgress:
        """Build the final answer. An uncopied variable is reported only if cells could have changed it."""
        if self._copy is None:
            return {"missing": {**self._partial, **self._missing}, "uncopied": {}, "remaining": []}
        values = self._held.values if self._held else {}
        reached = self._held.reached() if self._held and values else set()
        # A DuckDB relation is an immutable query, so no cell can have changed it.
        relation = library_class("duckdb", "DuckDBPyRelation")
        changed = {name for name in reached & values.keys() if not is_a(values[name], relation)}
        uncopied = {name: why for name, why in self._uncopied.items() if name in changed}
        remaining += _listing("These variables were only partly restored", _with_reasons(self._partial))
        return {"missing": self._missing, "uncopied": uncopied, "remaining": remaining}

    def _ask_for(self, needed: list[int]) -> RestoreProgress:
        self._incoming, self.filling = (
            [IncomingRecord(self._records[index]) for index in needed],
            self._fill(),
        )
        next(self.filling)
        return {"needed": needed}

    def _load(self, indexes: list[int], failed: list[int]) -> Iterator[None]:
        """Unpickle the groups' records, and add to `failed` the indexes of those that are worth salvaging."""
        for index, incoming in zip(indexes, self._incoming[2:]):
            try:
                self._values.update(zip(incoming.record["names"], incoming.load(self._context)))
            except Refusal as refusal:
                self._missing.update(dict.fromkeys(incoming.record["names"], str(refusal)))
                if not isinstance(refusal, TooSlow):
                    failed.append(index)
            if self._context.losses:
                self._partial[incoming.record["names"][0]] = connections.describe_losses(self._context.losses)
                self._context.losses = []
            yield None

    def _salvage(self) -> Iterator[None]:
        for incoming in self._incoming:
            if len(incoming.record["names"]) > 1:
                with contextlib.suppress(Refusal):
                    values, missing = incoming.salvage(self._context)
                    self._accept(values)
                    self._missing.update(missing)
            yield None

    def _load_again(self) -> None:
        """Retry the records that failed. A value may need other variables to be unpickled, and those are bound now."""
        while self._incoming:
            incoming = self._incoming.pop(0)
            with contextlib.suppress(Refusal):
                self._accept(dict(zip(incoming.record["names"], incoming.load(self._context, as_cell=True))))
        self._bind_values()

    def _bind_values(self) -> None:
        # That is no variable. Unpickling it has made it DuckDB's default connection.
        self._values.pop(connections.DEFAULT, None)
        self._namespace.update(self._values)
        self._values.clear()

    def _accept(self, values: dict[str, Any]) -> None:
        self._values.update(values)
        self._missing = {name: why for name, why in self._missing.items() if name not in values}

    def _fill(self) -> Generator[None, memoryview, None]:
        rest = memoryview(b"")
        for incoming in self._incoming:
            rest = yield from incoming.fill(rest)
        yield

    def _find_unchanged(self, unchanged: set[int]) -> Iterator[None]:
        """Add to `unchanged` the indexes of the records that the variables still match.

        Those variables keep their present objects, and their bytes are not transferred. A group that may have
        changed is pickled again, and compared by its digests.
        """
        indexes = {tuple(record["names"]): index for index, record in enumerate(self._records)}
        copied, pickler = set().union(*indexes), VariablePickler(self._namespace, self._context.root)
        if self._connections is not None and self._connections.has_open_default():
            unchanged.add(indexes.get((connections.DEFAULT,), -1))
        for group in kernel_groups().current():
            names = [name for name in variables_of(group) if name in copied]
            if not names or tuple(names) not in indexes:
                continue
            index = indexes[tuple(names)]
            wanted = self._records[index]
            if group.record is not None and group.record["names"] == names:
                if group.record["digests"] == wanted["digests"]:
                    unchanged.add(index)
                continue
            with contextlib.suppress(Refusal, KeyError):
                pickled = pickler.dump([self._namespace[name] for name in names])
                if not self._context.handles.keys() >= set(map(id, pickled.handles)):
                    raise Refusal("it holds a connection that has been closed")
                for found, digest in zip_longest(map(digest_of, pieces(pickled, [])), wanted["digests"]):
                    if found != digest:
                        break
                    yield None
                else:
                    unchanged.add(index)
            yield None

    def _bind(self) -> None:
        """Bind the unpickled and the held values. A restore also deletes the variables that the copy does not have."""
        namespace, held = self._namespace, self._held.values if self._held else {}
        lost = {name: why for name, why in self._uncopied.items() if name not in held}
        if self._connections is not None and self._connections.has_open_default():
            lost.pop(connections.DEFAULT, None)
        self._values.update(held)
        self._bind_values()
        self._missing.update(lost)
        if self._copy is None:
            return
        hidden = provided(namespace)
        wanted = set(held).union(*(record["names"] for record in self._records))
        for name in user_variables(namespace).keys() - wanted:
            if name in hidden:
                namespace[name] = hidden[name]
            else:
                del namespace[name]

    def _put_process_back(self, state: dict[str, Any]) -> list[str]:
        """Restore settings, modules and file positions. Returns sentences that say what was not undone."""
        held, root = self._held, self._context.root
        self._tracker.clients.inherited = self._lineage
        if held is None:
            remaining = _listing(
                "These are lost in the new kernel", self._tracker.unpack(state, self._context)
            )
            remaining += _listing(_STILL_RUNNING, self._tracker.first_background.still_running())
        else:
            remaining = [
                *_listing(
                    "These changes to modules were not undone",
                    self._tracker.restore_modules_and_settings(held),
                ),
                *_listing("These files could not go back to their positions", _rewind_files(held, root)),
                *_listing("These files were opened for writing, and could not be closed", left_open(held)),
                *_listing(_STILL_RUNNING, held.background.still_running()),
                *_listing("These processes were ended by an undo, and not started again", held.ended),
            ]
        if not settings.is_in_folder(state, root):
            remaining.append(f"The working folder could not be changed back to {state['folder']}.")
        return remaining

    def _put_databases_back(
        self, changed: list[HeldDatabase], contents: dict[int, IncomingRecord]
    ) -> list[str]:
        """Restore the content of the changed databases. Returns a sentence that names any that were not restored."""
        if self._copy is None:
            return []
        names = [*self._uncopied, *(name for record in self._records for name in record["names"])]
        if connections.DEFAULT not in names:
            connections.reset_default_connection()
        if self._held is None or self._connections is None:
            return []
        # Skip a database that has no dump and that only uncopied variables hold. `_report` names those variables,
        # if a cell could have changed them.
        uncopied = self._held.values.keys()
        changed = [each for each in changed if each.record is not None or not uncopied >= set(each.names)]
        dumps = {index: incoming.load(self._context) for index, incoming in contents.items()}
        failed = self._connections.put_back(dumps, changed, self._shared)
        return _listing("The databases of these variables were not put back", _with_reasons(failed))

    def _cache_records(self) -> None:
        """Give each restored group its record, so that the next copy need not pickle the group again."""
        if self._copy is None:
            kernel_groups().listener.names.add(EVERYTHING)
            return
        whole = (
            each for each in self._records if each["names"] and self._missing.keys().isdisjoint(each["names"])
        )
        records = {tuple(each["names"]): each for each in whole}
        for group in kernel_groups().current():
            if record := records.get(tuple(variables_of(group))):
                group.record = {**record, "uncopied": {}}


def _rewind_files(held: HeldCheckpoint, root: str) -> list[str]:
    """Move the checkpoint's open files to their old positions, and return the paths of those that failed.

    A file object that has not moved is rewound too, since it may have read ahead in a file that has been
    restored.
    """
    failed = []
    for described in held.files:
        try:
            if file := open_files.find(described, root):
                open_files.rewind(file, described)
        except OSError:
            failed.append(described.path)
    return failed


def _with_reasons(reasons: dict[str, str]) -> list[str]:
    return [f"{name} ({reason})" for name, reason in reasons.items()]


def _listing(title: str, names: list[str]) -> list[str]:
    """Return one sentence of the form "title: a, b.", or no sentence if there are no names."""
    more = f", and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return [f"{title}: {', '.join(names[:_MAX_LISTED])}{more}."] if names else []


class IncomingRecord:
    """Collects the bytes of one record as they arrive. Each buffer goes straight into the memory of its array."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.stream: deque[bytes] = deque()
        self.buffers: list[Any] = []

    def fill(self, chunk: memoryview) -> Generator[None, memoryview, memoryview]:
        """Consume `chunk`, and the chunks that are sent to this generator, until the record is complete.

        Returns the unused end of the last chunk, which belongs to the next record.
        """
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

    def load(self, context: rebuilding.UnpicklingContext, *, as_cell: bool = False) -> Any:
        """Unpickle the record, which uses its bytes up. Raises `Refusal` if that fails."""
        with _rebuilding(), time_limits.limit(MAX_SECONDS):
            return rebuilding.load(self.stream, self.buffers, context, as_cell=as_cell)

    def salvage(self, context: rebuilding.UnpicklingContext) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the variables that can be rebuilt, and the reasons for the others. The bytes are kept."""
        with _rebuilding():
            return salvage(
                self.record["names"], list(self.stream), [memoryview(each) for each in self.buffers], context
            )


@contextlib.contextmanager
def _rebuilding() -> Iterator[None]:
    """Turn any failure of unpickling into a `Refusal`."""
    try:
        yield
    except Overdue:
        raise TooSlow(f"rebuilding it takes more than {MAX_SECONDS} s") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise Refusal(could_not_rebuild(error)) from None


class TooSlow(Refusal):
    """Unpickling ran out of time. The record is not salvaged, since that would take as long again."""


def _allocate(size: int) -> Any:
    if size >= _HUGE_BYTES:
        with contextlib.suppress(ImportError):  # NumPy asks for huge pages, which fill several times faster.
            return import_module("numpy").empty(size, "u1")
    return bytearray(size)
