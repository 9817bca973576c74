"""Telling a model about tools, when there may be too many to show."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Mapping

from langcode._support.arguments import check_count
from langcode._support.text import clip
from langcode.tools._tool import Tool

_SHOWN_WHOLE = 30
_SHOWN_OF_MANY = 10
_QUERY_WORDS = 200
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")


class Catalog:
    """A set of tools that can be searched.

    Args:
        tools: Tools, or a mapping such as `jupyter.exposed`, from what code calls each one to the tool.
    """

    def __init__(self, tools: Mapping[str, Tool] | Iterable[Tool]) -> None:
        self._tools = dict(tools) if isinstance(tools, Mapping) else {tool.name: tool for tool in tools}

    @property
    def is_large(self) -> bool:
        """Whether there are more than 30 tools, so that `describe` shows only some."""
        return len(self._tools) > _SHOWN_WHOLE

    @property
    def search_tool(self) -> Tool:
        """The tool `search_tools`, with which a model finds the others."""

        def search_tools(query: str, limit: int = 5) -> str:
            """Find functions by a few words about what they do. Returns their signatures and docs, to print."""
            found = self.search(query, min(limit, _SHOWN_WHOLE))
            return self._stubs(found) or f"No function matches {clip(query, 80)!r}. Try other words."

        return Tool(search_tools, read_only=True)

    def search(self, query: str, limit: int = 5) -> list[str]:
        """Return the names of up to `limit` tools whose names or descriptions match the words, best first."""
        check_count("limit", limit)
        words = list(dict.fromkeys(_WORD.findall(query)))[:_QUERY_WORDS]
        if not words:
            return []
        names = list(self._tools)
        rows = (
            (number, _words(name), _words(f"{tool.description} {' '.join(tool.signature.parameters)}"))
            for number, (name, tool) in enumerate(self._tools.items())
        )
        with contextlib.closing(sqlite3.connect(":memory:")) as index:
            index.execute("CREATE VIRTUAL TABLE tools USING fts5(name, description, tokenize=porter)")
            index.executemany("INSERT INTO tools(rowid, name, description) VALUES (?, ?, ?)", rows)
            ranked = index.execute(
                "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 1), rowid LIMIT ?",
                (" OR ".join(f'"{word}"' for word in words), limit),
            )
            return [names[number] for (number,) in ranked]

    def describe(self, task: str = "") -> str:
        """Return the tools' stubs, for a prompt. Of over 30 tools, give the best for `task`, and how to search for
        others.
        """
        if not self.is_large:
            return self._stubs(self._tools)
        groups = Counter(name.rpartition(".")[0] for name in self._tools if "." in name)
        homes = "".join(f" {count:,} are in `{group}`." for group, count in groups.items())
        return "\n\n".join(
            filter(
                None,
                [
                    f"# There are {len(self._tools):,} functions.{homes} Find those not shown with search_tools.",
                    self.search_tool.stub,
                    self._stubs(self.search(task, _SHOWN_OF_MANY)),
                ],
            )
        )

    def _stubs(self, names: Iterable[str]) -> str:
        return "\n\n".join(
            self._tools[name].stub.replace(f"def {self._tools[name].name}", f"def {name}", 1)
            for name in names
        )


def _words(text: str) -> str:
    """Return the text as separate words, also where it is in snake_case or camelCase."""
    return " ".join(_WORD.findall(text))
