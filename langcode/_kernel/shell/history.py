"""Bounds on what IPython remembers of earlier cells, which is otherwise everything."""

from __future__ import annotations

import contextlib
import linecache
import re
from collections import deque
from typing import Any

_INPUTS = 100
_RESULTS = 10
_DEFINING_SOURCES = 1000
"""Tracebacks and `inspect` need the source of a function long after its cell ran."""

_DEFINITION = re.compile(r"\b(?:def|class|lambda)\b")


class HistoryLimit:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._trimmed = 0
        self._sources: dict[bool, deque[str]] = {True: deque(), False: deque()}
        self._names_given: dict[int, int] = {}
        shell._tee = lambda channel: contextlib.nullcontext()  # It keeps a copy of all printed text.
        shell.compile.get_code_name = self._name_source

    def _name_source(self, raw_code: str, transformed_code: str, number: int) -> str:
        repeat = self._names_given.get(number, 0)  # Magics and silent requests run code under one number.
        self._names_given = {number: repeat + 1}
        name = f"<cell {number}.{repeat}>" if repeat else f"<cell {number}>"
        defines = _DEFINITION.search(raw_code) is not None
        names = self._sources[defines]
        names.append(name)
        if len(names) > (_DEFINING_SOURCES if defines else _INPUTS):
            oldest = names.popleft()
            linecache.cache.pop(oldest, None)
            self._shell.compile._filename_map.pop(oldest, None)
        return name

    def trim(self) -> None:
        shell, history = self._shell, self._shell.history_manager
        for name in ("outputs", "exceptions", "output_hist_reprs", "db_input_cache", "db_output_cache"):
            getattr(history, name, []).clear()
        for count in range(self._trimmed + 1, shell.execution_count):
            history.output_hist.pop(count - _RESULTS, None)
            for name in (f"_{count - _RESULTS}", f"_i{count - _INPUTS}"):
                if name in shell.user_ns_hidden and shell.user_ns_hidden.pop(name) is shell.user_ns.get(name):
                    shell.user_ns.pop(name, None)
            for inputs in (history.input_hist_parsed, history.input_hist_raw):
                if 0 < count - _INPUTS < len(inputs):
                    inputs[count - _INPUTS] = ""  # Blanked, since `In` is indexed by number.
        self._trimmed = shell.execution_count - 1
