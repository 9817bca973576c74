"""Where pictures and tables leave the shell. Their facts go in the display's metadata, under "langcode"."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..shell.importing import when_imported
from . import libraries, tables
from .figures import Figures

MAX_SAVED = 20
"""How many saved pictures one cell shows. A cell that saves thousands is converting data."""


class Displays:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._figures = Figures(self)
        self._saved = 0
        self._is_busy = False
        self._format = shell.display_formatter.format
        shell.display_formatter.format = self._format_with_facts
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        when_imported("matplotlib.figure", self._figures.install)
        libraries.install(self)

    def _before_cell(self, _: object) -> None:
        self._saved = 0

    def _after_cell(self, _: object) -> None:
        self._figures.after_cell()
        if self._saved > MAX_SAVED:
            sys.stderr.write(f"[{self._saved - MAX_SAVED:,} more saved pictures are not shown]\n")

    def _format_with_facts(self, value: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        is_figure = self._figures.is_figure(value)
        if is_figure and self._figures.is_delivered(value):
            return {}, {}
        data, metadata = self._format(value, *args, **kwargs)
        with contextlib.suppress(Exception):  # The display matters more than the facts about it.
            if is_figure:
                metadata["langcode"] = self._figures.complete(value, data)
            elif data and (table := tables.describe(value)) is not None:
                metadata["langcode"] = {"table": table}
        return data, metadata

    def publish(self, data: dict[str, Any], facts: dict[str, Any]) -> None:
        self._shell.display_pub.publish(data, {"langcode": facts})

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """One library's saving goes through another's, which is not a second picture."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def after_saving(self, owner: Any, method: str, show: Callable[[Any, str], None]) -> None:
        """Wrap a method whose first argument is a file, so that `show` then gets its object and the path."""
        save = getattr(owner, method)

        @functools.wraps(save)
        def save_and_show(picture: Any, *args: Any, **kwargs: Any) -> Any:
            target = args[0] if args else kwargs.get("fname") or kwargs.get("fp") or kwargs.get("file")
            with self.busy() if not (is_inner := self._is_busy) else contextlib.nullcontext():
                result = save(picture, *args, **kwargs)
                if not is_inner and (path := _path_of(target)) is not None:
                    self._saved += 1
                    if self._saved <= MAX_SAVED:
                        with contextlib.suppress(Exception):  # The file is saved, and the cell goes on.
                            show(picture, path)
            return result

        setattr(owner, method, save_and_show)


def _path_of(target: Any) -> str | None:
    """The name of a path, an open file or matplotlib's `PdfPages`. A buffer in memory has none."""
    for name in (target, getattr(target, "_filename", None), getattr(target, "name", None)):
        if isinstance(name, (str, os.PathLike)):
            return os.fsdecode(name)
    return None
