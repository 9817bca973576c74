"""Builds a notebook of cells that have run, such that it can be run again from top to bottom."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langcode.jupyter._output.events import ExecutionEvent, Outputs, Status
from langcode.jupyter._output.failures import failure_position, split_at_failure

_BARE_EXIT = re.compile(r"(?<![\w.])(exit|quit)\b")


class Notebook:
    """Collects cells that have run, as a notebook that runs to its end even if some of them failed.

    A cell that raised an exception is tagged `raises-exception`. One that was interrupted or lost its kernel is
    tagged `skip-execution`, and the statements that it had finished follow as a cell of their own.

    Args:
        kernelspec: The notebook's kernel, with its `name`, its `display_name` and perhaps its `language`.
    """

    def __init__(self, kernelspec: Mapping[str, str]) -> None:
        self._kernelspec = dict(kernelspec)
        self._is_python = kernelspec.get("language", kernelspec["name"]).startswith("python")
        self._cells: list[dict[str, Any]] = []
        self._outputs, self._count = Outputs(), 0
        self._in_this_kernel: list[dict[str, Any]] = []
        """The cells since the last restart that will run."""

    def add_text(self, markdown: str) -> None:
        """Add a Markdown cell."""
        self._add({"cell_type": "markdown", "source": markdown})

    def add_cell(
        self, code: str, events: Sequence[ExecutionEvent] = (), status: Status = "ok", *, exited: bool = False
    ) -> None:
        """Add a code cell.

        Args:
            code: The cell's source.
            events: Its output.
            status: How it ended.
            exited: Whether `sys.exit` or `exit` ended it. With the exit code 0, its status is "ok".
        """
        has_ended = status in ("ok", "error")
        if has_ended and exited and self._is_python and (names := set(_BARE_EXIT.findall(code))):
            imports = ", ".join(f"exit as {name}" for name in sorted(names))
            self.add_cell(f"from sys import {imports}  # Jupyter's own would end the kernel.")
        self._count += 1
        outputs = self._outputs.of_cell(events, self._count)
        cell = self._add(
            {"cell_type": "code", "source": code, "execution_count": self._count, "outputs": outputs}
        )
        if has_ended:
            self._in_this_kernel.append(cell)
            if status == "error" or exited:
                cell["metadata"]["tags"] = ["raises-exception"]
            return
        cell["metadata"]["tags"] = ["skip-execution"]
        position = failure_position(events) if self._is_python and status != "died" else None
        if position and (finished := split_at_failure(code, position)[0]):
            self.add_cell(f"# The cell above was interrupted. This much of it had finished.\n{finished}")

    def add_restart(self, markdown: str) -> None:
        """Add a Markdown cell where the kernel lost its variables, and have a rerun lose them there too."""
        self.add_text(markdown)
        if not self._is_python:
            for cell in self._in_this_kernel:
                cell["metadata"]["tags"] = ["skip-execution"]
        elif (
            self._in_this_kernel
        ):  # Those cells still run, since later ones may need their files or packages.
            self.add_cell("%reset -f")
        self._in_this_kernel = []

    def to_dict(self) -> dict[str, Any]:
        """Return the notebook in version 4 of the format, as `write_notebook` takes it."""
        metadata = {"kernelspec": self._kernelspec}
        return {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": self._cells}

    def _add(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._cells.append({"id": f"cell-{len(self._cells)}", "metadata": {}} | fields)
        return self._cells[-1]
