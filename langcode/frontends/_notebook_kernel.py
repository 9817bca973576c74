"""Runs the langcode kernel, with the commands that need more than the executor."""

from collections.abc import Mapping
from typing import Any

from langcode.jupyter._served import Command, serve

_COMMANDS: dict[str, Command] = {}


def run_kernel(connection_file: str, options: Mapping[str, Any]) -> None:
    """`options` are keyword arguments for `Jupyter.local`."""
    serve(connection_file, options, _COMMANDS, lambda *_: None)
