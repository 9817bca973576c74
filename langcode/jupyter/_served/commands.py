"""Searches a cell for a command that the front carries out itself, such as `%undo`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from langcode.jupyter._served.request import Command

_FIRST_LINE = re.compile(r"(?:[^\S\n]*+(?:#.*+)?\n)*+[^\S\n]*+(%%?\w++)(?![^\s])(.*+)\n?")
"""A magic with its arguments, after any empty lines and comments. `%undo?` asks for help, and does not match."""


def find_command(code: str, commands: Mapping[str, Command]) -> tuple[Command, str, str, str] | None:
    """If the code starts with a command, return it, its arguments, its body, and the code to run after it."""
    match = _FIRST_LINE.match(code)
    if match is None or match[1] not in commands:
        return None
    command, line, below = commands[match[1]], match[2].strip(), code[match.end() :]
    if match[1].startswith("%%"):
        return command, line, below, ""
    # The empty lines keep the numbers in a traceback right.
    return command, line.partition("#")[0].strip(), "", "\n" * match[0].count("\n") + below
