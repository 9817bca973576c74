"""The server's instructions and the description of `run_code`, which tell a model of the exposed functions."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from datetime import timedelta

from langcode._support.arguments import describe
from langcode.frontends._code_tool import DESCRIPTION, describe_run_code
from langcode.tools import Catalog, Tool

MAX_BYTES = 2_048
"""Claude Code reads only this much of a tool's description, or of a server's instructions."""
SEARCH = "search_tools"
_HOW_TO_SEARCH = (
    f'In a cell, print({SEARCH}("a few words", limit=5)) gives the signatures and docs of those that match, '
    "and dir(SERVER) gives the names of all of a server's functions."
)


def instructions(timeout: timedelta, exposed: Mapping[str, Tool]) -> str:
    text = (
        "These tools run Python in a Jupyter kernel, whose variables last from one call to the next. "
        f"A cell may run for up to {describe(timeout.total_seconds())}. "
        "Before a risky step, try it with preview, or call checkpoint so that restore can undo it later."
    )
    if _functions(exposed):
        text += f" Cells can also call the tools of other servers, as SERVER.function(). {_HOW_TO_SEARCH}"
    return text


def run_code_description(exposed: Mapping[str, Tool]) -> str:
    """Say as much of the functions as fits: their docs, or else their signatures, or else some of their names."""
    functions = _functions(exposed)
    if not Catalog(functions).is_large and _fits(whole := describe_run_code(functions)):
        return whole
    text = f"{DESCRIPTION}\n\nThe code can call functions with no import, {len(functions):,} in all. {_HOW_TO_SEARCH}\n"
    signatures = "".join(
        "\n" + name + tool.stub.partition("\n")[0].removeprefix(f"def {tool.name}").removesuffix(":")
        for name, tool in functions.items()
    )
    if _fits(text + signatures):
        return text + signatures
    names = _servers_in_turn(functions)
    for shown, name in enumerate(names):
        if not _fits(f"{text}\n{name}\n[{len(names):,} more]"):
            return f"{text}\n[{len(names) - shown:,} more]"
        text += f"\n{name}"
    return text


def _functions(exposed: Mapping[str, Tool]) -> dict[str, Tool]:
    return {name: tool for name, tool in exposed.items() if name != SEARCH}


def _servers_in_turn(functions: Mapping[str, Tool]) -> list[str]:
    """Order the names so that a list that is cut short still has some from each server."""
    servers = [list(names) for _, names in itertools.groupby(functions, lambda name: name.partition(".")[0])]
    return [name for names in itertools.zip_longest(*servers) for name in names if name]


def _fits(text: str) -> bool:
    return len(text.encode(errors="backslashreplace")) <= MAX_BYTES
