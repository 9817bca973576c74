"""What `run` and `chat` return, and how a run is exported as a script or a notebook."""

# mypy: allow-untyped-calls
from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from langcode._support.files import replacing
from langcode.agent._display import headline, show_reply, show_run
from langcode.agent._prompts.blocks import find_blocks
from langcode.agent._records import Attempt, Solution, StopReason
from langcode.agent._source import parse_python, split_imports
from langcode.errors import UsageError
from langcode.jupyter import ExecutionEvent, ExecutionResult, ImageString
from langcode.jupyter.display import Outputs, write_notebook
from langcode.models import Usage


@dataclass
class Run:
    """What `CodeAgent.run` returns: the best program for a question, and the attempts that led to it.

    Attributes:
        question: What was asked.
        stop_reason: Why the run ended.
        best: The attempt that passed, or else the one that got furthest. None if the model never replied.
        attempts: All the attempts, in order.
        usage: The tokens of all the model's replies.
        value: The value that `returns=` asked for, as the code computed it. None if the run failed.
        warnings: A sentence for each reason to doubt the result, and for each thing that a rollback left behind.
    """

    question: str
    stop_reason: StopReason
    best: Attempt | None
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    _earlier: tuple[str, ...] = field(default=(), repr=False)
    """The code of the conversation's earlier cells, whose variables the solution may use."""
    value: Any = field(default=None, compare=False)
    warnings: list[str] = field(default_factory=list)

    @property
    def success(self) -> bool:
        """Whether the stop reason is "passed"."""
        return self.stop_reason == "passed"

    @property
    def solution(self) -> Solution | None:
        """The best attempt's program."""
        return self.best.solution if self.best else None

    @property
    def result(self) -> ExecutionResult | None:
        """The result of the best attempt's cell, or None if it did not run."""
        return self.best.result if self.best else None

    def to_script(self, path: str | os.PathLike[str]) -> Path:
        """Write the solution as a Python file, after the conversation's earlier code, and return the path.

        Raises:
            UsageError: If the run has no solution.
        """
        return _write_script(*self._exported(), Path(path))

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the question, the solution and its output as a notebook, and return the path.

        Raises:
            UsageError: If the run has no solution.
        """
        return _write_notebook(*self._exported(), self.result.events if self.result else (), Path(path))

    def _exported(self) -> tuple[str, list[str]]:
        """The description that heads a script or a notebook, and the source of each of its cells."""
        if self.solution is None:
            raise UsageError(f"There is nothing to export: the run ended ({self.stop_reason}) with no code.")
        failed = f"This code did not pass its checks (the run ended: {self.stop_reason})."
        about = [self.question.strip(), "" if self.success else failed, self.solution.prefix]
        return "\n\n".join(filter(None, about)), [*self._earlier, self.solution.source]

    def _ipython_display_(self) -> None:
        title = headline(self.stop_reason, len(self.attempts), self.usage)
        show_run(title, self.attempts, self.best, self.warnings)


@dataclass
class ChatReply:
    """What `CodeAgent.chat` returns: the answer to a message, and the cells that led to it.

    Attributes:
        answer: The model's prose. With `returns=`, the value as text.
        stop_reason: Why the model stopped running cells.
        attempts: The cells that the model ran, including those that failed.
        usage: The tokens of all the model's replies.
        value: The value that `returns=` asked for, as the code computed it. None if the agent failed.
        unsupported: The numbers in `answer`, as written, that are in no cell's output and in no question.
        warnings: A sentence for each other reason to doubt the answer, and for each thing that a rollback left
            behind.
    """

    answer: str
    stop_reason: StopReason
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    value: Any = field(default=None, compare=False)
    unsupported: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def success(self) -> bool:
        """Whether the stop reason is "passed"."""
        return self.stop_reason == "passed"

    @property
    def images(self) -> list[ImageString]:
        """The plots and other images from the cells that passed."""
        return [
            image for each in self.attempts if each.passed and each.result for image in each.result.images
        ]

    def _ipython_display_(self) -> None:
        title = "" if self.success else headline(self.stop_reason, len(self.attempts), self.usage)
        # A model that was told to run no more code may write some anyway, and that is no answer.
        is_code = not self.success and any(block.is_python for block in find_blocks(self.answer))
        answer = "" if is_code else self.answer
        warnings = list(self.warnings)
        if answer and self.unsupported:
            warnings.insert(0, f"Nothing computed these numbers: {', '.join(self.unsupported)}.")
        show_reply(title, self.attempts, answer, warnings, is_markdown=self.value is None)


def _write_script(about: str, sources: Sequence[str], path: Path) -> Path:
    """Write the cells one after another as a Python file, with `about` as a comment at the top."""
    comment = "\n".join(f"# {line}".rstrip() for line in about.splitlines())
    cells = [split_imports(_as_python(source)) for source in sources]
    # A kernel accepts `from __future__` in any cell, but a file must begin with it.
    futures = [
        line for imports, _ in cells for line in imports.split("\n") if line.startswith("from __future__")
    ]
    parts = [comment, "\n".join(dict.fromkeys(futures))]
    for imports, code in cells:
        parts += ["\n".join(line for line in imports.split("\n") if line not in futures), code]
    with replacing(path) as file:
        file.write("\n\n".join(filter(None, parts)).encode(errors="replace") + b"\n")
    return path


def _write_notebook(about: str, sources: Sequence[str], events: Sequence[ExecutionEvent], path: Path) -> Path:
    """Write the cells as a notebook. The last cell has `about` as Markdown above it, and `events` as its output."""
    from nbformat import v4

    count = len(sources)
    cells = [
        *(v4.new_code_cell(source) for source in sources[:-1]),
        # The text comes from the user and the model, so it must not become HTML or load an image.
        v4.new_markdown_cell(about.replace("<", "&lt;").replace("![", "!\\[")),
        v4.new_code_cell(sources[-1], execution_count=count) | {"outputs": Outputs().of_cell(events, count)},
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return write_notebook(v4.new_notebook(metadata={"kernelspec": kernel}) | {"cells": cells}, path)


def _as_python(source: str) -> str:
    """Turn a cell into plain Python. Magics become calls of `get_ipython()`, as in nbconvert's scripts."""
    try:
        parse_python(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        return str(TransformerManager().transform_cell(source))
    return source
