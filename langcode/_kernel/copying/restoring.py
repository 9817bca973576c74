"""Putting a copy of the variables back. `taking.py` describes its manifest.

The host calls `begin`, then `proceed` until it learns which pickles are needed, `receive` or `read` for their
bytes, and `proceed` again until the end. Nothing changes in the kernel before all the bytes have arrived.
Unpickling uses the bytes up, so those of a pickle that fails are asked for a second time, to salvage it.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Generator, Iterator
from itertools import zip_longest
from typing import Any

from ..transfer.wire import Refusal
from . import connections, host_file, open_files, rebuilding, surroundings
from .arrivals import Arrival, Record, TooSlow
from .connections import HeldDatabase
from .groups import kernel_groups, variables_of
from .letting_go import left_open
from .mentions import EVERYTHING
from .pickling import Pickling
from .taking import STEP_SECONDS, digest_of, pieces, python_version
from .variables import get_shell, is_a, library_class, provided, user_variables
from .watchdog import watchdog
from .watching import Held, kernel_watch

_NAMED = 8
"""How many things a sentence of the report lists."""
_READ_BYTES = 1 << 18
"""Few enough to stay in the processor's cache."""


class _VariableRestore:
    def __init__(
        self, manifest: dict[str, Any], copy: str | None, purpose: str, is_attached: bool, shared: list[str]
    ) -> None:
        self._records: list[Record] = manifest["records"]
        self._uncopied: dict[str, str] = manifest["uncopied"]
        self._lineage, self._is_attached = manifest["lineage"], is_attached
        self._copy, self._namespace, self._watch = copy, get_shell().user_ns, kernel_watch()
        self._held = self._watch.held.get(copy or "")
        self._context = rebuilding.Context(self._watch.root, purpose)
        self._connections, self._shared = self._held.connections if self._held else None, shared
        self._arrivals: list[Arrival] = []
        self._partial: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._missing: dict[str, str] = {}
        self.steps = self._run()
        self.filling = self._fill()

    def check(self) -> None:
        """Another client's cell can come between any two requests. A load undoes nothing."""
        if self._copy is not None:
            self._watch.clients.check(self._lineage, self._is_attached)

    def _run(self) -> Iterator[dict[str, Any] | None]:
        """Yields None after each piece of work, and an answer when it has one for the host."""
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
        # Unpickling changes classes in place, and the restore may be interrupted.
        kernel_groups().mentions.names.update(*(each.record["names"] for each in self._arrivals))
        state, generators = self._arrivals[0].load(self._context), self._arrivals[1]
        contents = dict(zip(dumps, self._arrivals[2 + len(groups) :]))
        sys.modules.update(self._held.modules if self._held else {})
        surroundings.prepare(state, self._context.root)
        failed: list[int] = []
        yield from self._load(groups, failed)
        self._arrivals = []
        if failed:
            yield self._ask_for(failed)
            yield from self._salvage()
        self._bind()  # From here on nothing yields, so no other client's cell can come in between.
        remaining = self._put_process_back(state) if self._copy is not None else []
        remaining += self._put_databases_back(databases, contents)
        self._load_again()
        with contextlib.suppress(Exception):  # The library is not installed here.
            surroundings.set_generators(state, {})
            surroundings.set_generators(state, generators.load(self._context))
        self._note_records()
        yield self._report(remaining)

    def _report(self, remaining: list[str]) -> dict[str, Any]:
        if self._copy is None:
            return {"missing": {**self._partial, **self._missing}, "uncopied": {}, "remaining": []}
        values = self._held.values if self._held else {}
        reached = self._held.reached() if self._held and values else set()
        # A relation is a query, which nothing changes.
        relation = library_class("duckdb", "DuckDBPyRelation")
        changed = {name for name in reached & values.keys() if not is_a(values[name], relation)}
        uncopied = {name: why for name, why in self._uncopied.items() if name in changed}
        remaining += _listing("These are not quite as they were", _with_reasons(self._partial))
        return {"missing": self._missing, "uncopied": uncopied, "remaining": remaining}

    def _ask_for(self, needed: list[int]) -> dict[str, Any]:
        self._arrivals, self.filling = [Arrival(self._records[index]) for index in needed], self._fill()
        next(self.filling)
        return {"needed": needed}

    def _load(self, indexes: list[int], failed: list[int]) -> Iterator[None]:
        for index, arrival in zip(indexes, self._arrivals[2:]):
            try:
                self._values.update(zip(arrival.record["names"], arrival.load(self._context)))
            except Refusal as refusal:
                self._missing.update(dict.fromkeys(arrival.record["names"], str(refusal)))
                if not isinstance(refusal, TooSlow):
                    failed.append(index)
            if self._context.losses:
                self._partial[arrival.record["names"][0]] = connections.lacking(self._context.losses)
                self._context.losses = []
            yield None

    def _salvage(self) -> Iterator[None]:
        for arrival in self._arrivals:
            if len(arrival.record["names"]) > 1:
                with contextlib.suppress(Refusal):
                    values, missing = arrival.salvage(self._context)
                    self._found(values)
                    self._missing.update(missing)
            yield None

    def _load_again(self) -> None:
        """A value may need other variables to be rebuilt, and they are bound by now."""
        while self._arrivals:
            arrival = self._arrivals.pop(0)
            with contextlib.suppress(Refusal):
                self._found(dict(zip(arrival.record["names"], arrival.load(self._context, as_cell=True))))
        self._bind_values()

    def _bind_values(self) -> None:
        self._values.pop(connections.DEFAULT, None)  # It became the default as it was made.
        self._namespace.update(self._values)
        self._values.clear()

    def _found(self, values: dict[str, Any]) -> None:
        self._values.update(values)
        self._missing = {name: why for name, why in self._missing.items() if name not in values}

    def _fill(self) -> Generator[None, memoryview, None]:
        rest = memoryview(b"")
        for arrival in self._arrivals:
            rest = yield from arrival.fill(rest)
        yield

    def _find_unchanged(self, unchanged: set[int]) -> Iterator[None]:
        """Variables that are still as they were stay the very same objects, and cost no transfer."""
        indexes = {tuple(record["names"]): index for index, record in enumerate(self._records)}
        copied, pickling = set().union(*indexes), Pickling(self._namespace, self._context.root)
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
                pickled = pickling.dump([self._namespace[name] for name in names])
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
        """Put back what is not in a variable. Returns a sentence for each thing that stays as it is."""
        held, root = self._held, self._context.root
        self._watch.clients.inherited = self._lineage
        if held is None:
            remaining = _listing("These are lost in the new kernel", self._watch.unpack(state, self._context))
        else:
            remaining = [
                *_listing("These changes to modules were not undone", self._watch.go_back(held)),
                *_listing("These files could not go back to their positions", _rewind_files(held, root)),
                *_listing("These files were opened for writing, and could not be closed", left_open(held)),
                *_listing("These were started, and are still running", held.background.still_running()),
                *_listing("These processes were ended by an undo, and not started again", held.ended),
            ]
        if not surroundings.is_in_folder(state, root):
            remaining.append(f"The working folder could not be changed back to {state['folder']}.")
        return remaining

    def _put_databases_back(self, changed: list[HeldDatabase], contents: dict[int, Arrival]) -> list[str]:
        if self._copy is None:
            return []
        names = [*self._uncopied, *(name for record in self._records for name in record["names"])]
        if connections.DEFAULT not in names:
            connections.set_default_aside()
        if self._held is None or self._connections is None:
            return []
        # Of a database that could not be copied, the report names the variables if a cell could reach them.
        uncopied = self._held.values.keys()
        changed = [each for each in changed if each.record is not None or not uncopied >= set(each.names)]
        dumps = {index: arrival.load(self._context) for index, arrival in contents.items()}
        failed = self._connections.put_back(dumps, changed, self._shared)
        return _listing("The databases of these were not put back", _with_reasons(failed))

    def _note_records(self) -> None:
        """The next copy need not pickle what has just been restored."""
        if self._copy is None:
            kernel_groups().mentions.names.add(EVERYTHING)
            return
        whole = (
            each for each in self._records if each["names"] and self._missing.keys().isdisjoint(each["names"])
        )
        records = {tuple(each["names"]): each for each in whole}
        for group in kernel_groups().current():
            if record := records.get(tuple(variables_of(group))):
                group.record = {**record, "uncopied": {}}


def _rewind_files(held: Held, root: str) -> list[str]:
    """Even a file object that has not moved may have read ahead in bytes that have been put back since."""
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
    """One sentence, or none if there are no names."""
    more = f", and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [f"{title}: {', '.join(names[:_NAMED])}{more}."] if names else []


_transfers: dict[str, _VariableRestore] = {}


def begin(transfer: str, manifest: dict[str, Any], root: str | None, **options: Any) -> Any:
    """Start, and answer as `proceed` does.

    `options` has the name of the `copy`, or None to leave other variables alone, the `purpose` as `Context` has
    it, whether the session `is_attached` to someone else's kernel, and the paths of `shared` databases.
    """
    ours, theirs = python_version(), manifest["python"]
    if ours["bytecode"] != theirs["bytecode"] and any(record["has_code"] for record in manifest["records"]):
        raise Refusal(
            f"its functions and classes were compiled by {theirs['name']}, and this kernel runs {ours['name']}. "
            "Use a kernel with that version of Python"
        )
    kernel_watch().listen(root)
    _transfers[transfer] = _VariableRestore(manifest, **options)
    return proceed(transfer)


def proceed(transfer: str) -> dict[str, Any] | None:
    """Work for a while. Gives None, or the indexes of the `needed` records, or at the end the report."""
    answer, deadline = None, time.monotonic() + STEP_SECONDS
    _transfers[transfer].check()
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
