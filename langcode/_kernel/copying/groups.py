"""The kernel's variables in groups, each kept for as long as no code could have changed it."""

from __future__ import annotations

import functools
import gc
import sys
import traceback
from collections import Counter
from typing import Any

from .mentions import REFLECTIVE, Mentions, names_in
from .sharing import Group, SharingSearch
from .variables import OUTPUT_NAME, get_shell, user_variables

OUTPUT = "<output>"
"""Starts the name under which a cell's result joins a group. It may be a variable's value, or a view of one."""


def variables_of(group: Group) -> list[str]:
    """The names of a group's variables, in order."""
    return sorted(name for name in group.ids if not name.startswith(OUTPUT))


def reach(groups: list[Group], mentioned: set[str]) -> set[str]:
    """The mentioned names, with those that they lead to through shared objects and through functions."""
    names, left = set(mentioned), set(groups)
    while not names & REFLECTIVE:
        sees_results = any(map(OUTPUT_NAME.fullmatch, names))
        reached = {
            group
            for group in left
            if not names.isdisjoint(group.ids) or (sees_results and len(variables_of(group)) < len(group.ids))
        }
        if not reached:
            return names
        left -= reached
        names.update(*(group.ids for group in reached), *(group.mentions for group in reached))
    return names.union(*(group.ids for group in groups))


class Groups:
    """The groups of one shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._groups: list[Group] = []
        self.mentions = Mentions(shell)

    def current(self) -> list[Group]:
        """Every group. Those that may have changed are made anew, and so have no record."""
        mentions = self.mentions
        self._groups = self._unreached()
        if mentions.names & REFLECTIVE:
            mentions.find_functions()
        # Code that no variable holds is a callback or a thread's. It may run, and be gone, before the next time.
        running = {key: names_in(code) for key, code in self._loose_code()}
        mentions.names = set().union(*running.values())
        self._groups += self._walk().groups()
        for group in self._groups:
            for key in group.code:
                running.pop(key, None)
        mentions.names = set().union(*running.values())
        return self._groups

    def _loose_code(self) -> list[tuple[int, Any]]:
        held = set().union(*(group.code for group in self._groups))
        return [(key, code) for key, code in list(self.mentions.code.items()) if key not in held]

    def _unreached(self) -> list[Group]:
        """Add to the mentioned names all that they lead to, and return the groups that are left."""
        names, ids = self.mentions.names, {name: id(value) for name, value in self._roots().items()}
        by_name: dict[str, list[Group]] = {}
        pending = []
        for group in self._groups:
            group.ids = {n: key for n, key in group.ids.items() if n in ids or not n.startswith(OUTPUT)}
            if group.is_exposed or not group.ids or any(ids.get(n) != key for n, key in group.ids.items()):
                pending.append(group)
            for name in group.ids:
                by_name.setdefault(OUTPUT if name.startswith(OUTPUT) else name, []).append(group)
        borrowers = [group for group in self._groups if group.borrows]
        reached: set[Group] = set()
        fresh = set(names)
        while fresh or pending:
            for name in fresh:
                named = by_name.pop(name, []) + (
                    by_name.pop(OUTPUT, []) if OUTPUT_NAME.fullmatch(name) else []
                )
                pending += named
                if any(group.lends for group in named):
                    pending, borrowers = pending + borrowers, []
            fresh = set().union(*(group.mentions for group in set(pending) - reached)) - names
            reached.update(pending)
            names |= fresh
            pending = []
        return [] if names & REFLECTIVE else [group for group in self._groups if group not in reached]

    def _roots(self) -> dict[str, Any]:
        hidden = self._shell.user_ns_hidden
        results = [value for name, value in hidden.items() if name[:1] == "_" and OUTPUT_NAME.fullmatch(name)]
        outputs = {f"{OUTPUT}{id(value)}": value for value in [*results, *self._results()]}
        outputs.pop(f"{OUTPUT}{id(hidden.get('_oh'))}", None)
        return {**user_variables(self._shell.user_ns), **outputs}

    def _results(self) -> list[Any]:
        """One item for each reference that IPython keeps to a cell's result, apart from the namespace's."""
        shell = self._shell
        latest = [getattr(shell.displayhook, name, None) for name in ("_", "__", "___")]
        last = getattr(shell.last_execution_result, "result", None)
        return [*shell.history_manager.output_hist.values(), *latest, last]

    def _walk(self) -> SharingSearch:
        shell, roots = self._shell, self._roots()
        known = [
            *shell.user_ns.values(),
            *shell.user_ns_hidden.values(),
            *self._results(),
            *held_by_last_error(),
        ]
        ignored = set(map(id, shell.user_ns_hidden.values())) - set(map(id, roots.values()))
        walk = SharingSearch(self.mentions, ignored, Counter(map(id, known)))
        for name in roots.keys() - set().union(*(group.ids for group in self._groups)):
            walk.add(name, roots[name])
        return walk


def held_by_last_error() -> list[Any]:
    """After a failed `frame["typo"]`, the traceback holds the frame, and only a debugger can get at it."""
    error = getattr(sys, "last_value", None)
    frames = {frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))}
    return gc.get_referents(*frames)


@functools.cache
def kernel_groups() -> Groups:
    """The groups of this kernel's shell."""
    return Groups(get_shell())
