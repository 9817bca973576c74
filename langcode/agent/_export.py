"""Writes an answer as a script or a notebook that gives the same answer in a fresh kernel.

No analysis of source can be sure which cells an answer needs. So an export has every cell whose effects were still
in the kernel, whoever ran it. Whatever no code can do again is listed at its top.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from langcode._kernel.inspecting.secrets import mask
from langcode._support.files import replacing
from langcode._support.text import clip, paragraphs
from langcode.agent._script import Script
from langcode.agent._source import assigned, needed_names
from langcode.jupyter import ExecutionResult
from langcode.jupyter._adapter import TranscriptEntry
from langcode.jupyter.display import Notebook, write_notebook

_KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
_OUTPUT_HISTORY = re.compile(r"_{1,3}|_\d+|_[io]h|_i{1,3}|_i\d+|In|Out")


@dataclass(frozen=True)
class Export:
    """All that an answer rests on. It needs no session, so it can be written after that has closed.

    Attributes:
        entries: What had happened in the kernel, up to the answer's last cell.
        results: The results of the answer's own cells, by their place in `entries`. None for one that did not run.
        value: An expression for the value that `returns=` asked for, if there is one.
    """

    entries: tuple[TranscriptEntry, ...] = ()
    results: Mapping[int, ExecutionResult | None] = field(default_factory=dict)
    value: str = ""

    @property
    def has_code(self) -> bool:
        return any(entry.kind == "cell" for entry in self.entries)

    def write_script(self, about: str, path: str | os.PathLike[str]) -> Path:
        script = Script()
        shown = self.results or [at for at, entry in enumerate(self.entries) if entry.kind == "cell"][-1:]
        for at, entry in enumerate(self.entries):
            if _code_of(entry):
                is_value = bool(self.value) and entry.code.rstrip().endswith(f"\n{self.value}")
                script.add_entry(entry, prints_last_value=at in shown and not is_value)
            elif note := _placeholder(entry):
                script.add_comment(note)
        if self.value:
            script.add_code(f"print({self.value})")
        with replacing(path) as file:
            file.write(script.text(self._heading(about)).encode(errors="replace"))
        return Path(path)

    def write_notebook(self, about: str, path: str | os.PathLike[str]) -> Path:
        notebook = Notebook(_KERNELSPEC)
        notebook.add_text(_as_markdown(self._heading(about)))
        for at, entry in enumerate(self.entries):
            if result := self.results.get(at):
                notebook.add_cell(entry.code, result.events, result.status, exited=entry.exited)
            elif _code_of(entry):
                finished, unfinished = entry.parts()
                if unfinished and entry.status in ("ok", "error"):
                    notebook.add_cell(paragraphs(finished, unfinished), (), "error", exited=entry.exited)
                elif finished:
                    notebook.add_cell(finished)
            elif note := _placeholder(entry):
                notebook.add_text(_as_markdown(note))
        if self.value:
            notebook.add_cell(self.value)
        return write_notebook(notebook.to_dict(), path)

    def _heading(self, about: str) -> str:
        gaps = "\n".join(f"- {gap}" for gap in dict.fromkeys(self._gaps()))
        return paragraphs(about, gaps and f"This may not give the same answer:\n\n{gaps}")

    def _gaps(self) -> Iterator[str]:
        """Yield a sentence for each thing that the export cannot do again."""
        bound: set[str] = set()
        for entry in self.entries:
            match entry.kind:
                case "set" if not _code_of(entry):
                    yield (
                        f"`{entry.names[0]}` came from set(), and is too large, is not plain data or may be a "
                        "secret. Define it at the place that is marked."
                    )
                case "load":
                    yield "Variables came from a saved state. Define them at the place that is marked."
                case "missing":
                    yield "Some cells are missing: there was no room in the session's transcript."
                case "gap" if not entry.names or any(map(self._mentions, entry.names)):
                    yield entry.text
                case "cell" | "expression":
                    yield from _gaps_in_code(entry, bound)
                    bound |= assigned(entry.code)

    def _mentions(self, word: str) -> bool:
        return any(word in entry.code for entry in self.entries)


def _code_of(entry: TranscriptEntry) -> str:
    """The entry's code, unless it sets a variable to one of the secrets in this process's environment."""
    return "" if entry.kind == "set" and mask(entry.code) != entry.code else entry.code


def _placeholder(entry: TranscriptEntry) -> str:
    """The text that marks where something is lacking."""
    if entry.kind == "set":
        return f"Define `{entry.names[0]}` here."
    return entry.text if entry.kind in ("load", "missing") else ""


def _gaps_in_code(entry: TranscriptEntry, bound: set[str]) -> Iterator[str]:
    for name in entry.names:
        yield f"The code calls `{name}`, a function that the host exposed. Define it first."
    start = clip(" ".join(entry.code.split()), 60)
    if entry.had_stdin:
        yield f"The cell `{start}` was given standard input, which is not here."
    if entry.status not in ("ok", "error"):
        yield f"The cell `{start}` was interrupted. Only the statements that are known to have finished are here."
    for name in sorted(filter(_OUTPUT_HISTORY.fullmatch, needed_names(entry.code) - bound)):
        yield f"The cell `{start}` reads `{name}`, from the kernel's history of inputs and results."


def _as_markdown(text: str) -> str:
    """The text comes from the user, the model and the kernel, so it must not become HTML or load an image."""
    return text.replace("<", "&lt;").replace("![", "!\\[")
