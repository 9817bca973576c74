"""Exposing an agent's tools in its session, so that other agents on the same session cannot call them."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langcode.errors import UsageError
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.tools import Catalog, Tool, as_tool

_agents_tools: weakref.WeakSet[Tool] = weakref.WeakSet()
"""The tools of all agents. Any other exposed function was exposed by the user, and every agent may call it."""


class AgentTools:
    """The tools that one agent was given."""

    def __init__(self, tools: Iterable[Callable[..., Any] | Tool]) -> None:
        # Tools are told apart by identity, and another agent or the user may hold the same object. So copy them.
        own = [copy.copy(as_tool(tool)) for tool in tools]
        for name, count in Counter(tool.name for tool in own).most_common(1):
            if count > 1:
                raise UsageError(
                    f'Two tools are named {name!r}. Rename one with as_tool(function, name="...").'
                )
        self._own = {tool.name: tool for tool in own}
        _agents_tools.update(own)

    def __bool__(self) -> bool:
        return bool(self._own)

    def callable_in(self, executor: ExecutorAdapter) -> dict[str, Tool]:
        """Return the functions that this agent's code may call, by name: its own tools, and those the user exposed."""
        return {
            name: tool for name, tool in _exposed(executor).items() if tool not in _agents_tools
        } | self._own

    async def expose(self, executor: ExecutorAdapter, *, again: bool = False) -> None:
        """Withdraw other agents' tools from the session, and expose this agent's.

        Args:
            executor: The session.
            again: Expose even those tools that the session lists already. An executor that cannot list its
                exposed functions gets the tools only with `again`.
        """
        exposed = _exposed(executor)
        for name, tool in exposed.items():
            if tool in _agents_tools and name not in self._own:
                await executor.invoke("withdraw", name)
        lists_exposed = hasattr(executor.executor, "exposed")
        for name, tool in self._own.items():
            present = exposed.get(name)
            if present is not None and present not in _agents_tools and _is_same_tool(present, tool):
                continue  # The user exposed it too. Replacing theirs would let the next agent withdraw it.
            if again or (lists_exposed and present is not tool):
                await executor.invoke("expose", tool)
        if again and not lists_exposed and (catalog := Catalog(self._own)).is_large:
            await executor.invoke("expose", catalog.search_tool)


def _is_same_tool(first: Tool, second: Tool) -> bool:
    return (first.function, first.approve) == (second.function, second.approve)


def _exposed(executor: ExecutorAdapter) -> Mapping[str, Tool]:
    return dict(getattr(executor.executor, "exposed", {}))
