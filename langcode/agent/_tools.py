"""An agent's own tools, on a session that it may share with other agents and with the user's functions."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langcode.errors import UsageError
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.tools import Catalog, Tool, as_tool

_of_agents: weakref.WeakSet[Tool] = weakref.WeakSet()
"""The tools of every agent. Any other exposed function is the user's, and all agents may call it."""


class AgentTools:
    """The tools that one agent was given."""

    def __init__(self, tools: Iterable[Callable[..., Any] | Tool]) -> None:
        # Copies, so that each can be told from the same tool in another agent's hands, or the user's.
        own = [copy.copy(as_tool(tool)) for tool in tools]
        for name, count in Counter(tool.name for tool in own).most_common(1):
            if count > 1:
                raise UsageError(
                    f'Two tools are named {name!r}. Rename one with as_tool(function, name="...").'
                )
        self._own = {tool.name: tool for tool in own}
        _of_agents.update(own)

    def __bool__(self) -> bool:
        return bool(self._own)

    def callable_in(self, executor: ExecutorAdapter) -> dict[str, Tool]:
        """All that this agent's code may call, by the name that it would write."""
        return {name: tool for name, tool in _exposed(executor).items() if tool not in _of_agents} | self._own

    async def expose(self, executor: ExecutorAdapter, *, again: bool = False) -> None:
        """Withdraw other agents' tools, and expose these: all with `again`, or else those that are not there."""
        exposed = _exposed(executor)
        for name, tool in exposed.items():
            if tool in _of_agents and name not in self._own:
                await executor.invoke("withdraw", name)
        is_listed = hasattr(executor.executor, "exposed")
        for name, tool in self._own.items():
            present = exposed.get(name)
            is_users = present is not None and present not in _of_agents
            is_same = present is not None and (present.function, present.approve) == (
                tool.function,
                tool.approve,
            )
            if not (is_users and is_same) and (again or (is_listed and present is not tool)):
                await executor.invoke("expose", tool)
        if again and not is_listed and (catalog := Catalog(self._own)).is_large:
            await executor.invoke("expose", catalog.search_tool)


def _exposed(executor: ExecutorAdapter) -> Mapping[str, Tool]:
    return dict(getattr(executor.executor, "exposed", {}))
