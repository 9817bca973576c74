"""Turns a kernel's cells into one Python file that does what they did.

A kernel accepts much that a file does not: magics, `await` outside a function, `from __future__` in any cell, and
cells that fail without ending the program.
"""

from __future__ import annotations

import ast
import inspect
import re
import warnings

from langcode._support.text import paragraphs, printable
from langcode.agent._source import DEFINITIONS, parse_python
from langcode.jupyter._adapter import TranscriptEntry

_START_IPYTHON = """\
if "get_ipython" not in globals():  # Some of the code below needs IPython.
    import sys as _sys

    from IPython.core.interactiveshell import InteractiveShell as _Shell
    from traitlets.config import Config as _Config

    _Shell.instance(
        config=_Config(HistoryManager={"enabled": False}), user_module=_sys.modules[__name__], user_ns=globals()
    ).enable_gui = lambda gui=None: None"""

_DEFINE_RUN_CELL = """\
import ast as _ast
import asyncio as _asyncio

_event_loop = _asyncio.new_event_loop()


def _run_cell(source):  # For code that only a cell may hold, such as `await` outside a function.
    if running := eval(compile(source, "<cell>", "exec", _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()):
        _event_loop.run_until_complete(running)"""

_SHOW = "if _shown is not None:\n    print(_shown)"
_WARN_OF_SUCCESS = "__import__('warnings').warn('This failed in the session, so the answer may differ now.')"
_USES_IPYTHON = re.compile(r"(?<![\w.])(get_ipython|display)\(")
_BARE_MAGIC = re.compile(r"(cd|ls|cat|cp|mv|rm|mkdir|run|time) +[^\s=(\[,][^=\n]*|ls|pwd|whos?")
"""Matches a cell such as `cd /data`, which is valid Python, but which IPython takes for a magic."""


class Script:
    """Collects cells, and gives the text of the file."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._futures: list[str] = []
        self._needs_run_cell = False

    def add_comment(self, text: str) -> None:
        self._parts.append(_comment(text))

    def add_code(self, code: str, *, prints_last_value: bool = False) -> None:
        """Add code that ran to its end."""
        source = _as_python(code)
        if prints_last_value:
            source = _printing_last_value(source)
        self._add(self._without_futures(source))

    def add_entry(self, entry: TranscriptEntry, *, prints_last_value: bool) -> None:
        """Add a cell, as far as it got. An interrupted statement is left out, since it might never end."""
        finished, unfinished = entry.parts()
        self.add_code(finished, prints_last_value=prints_last_value and not unfinished)
        if entry.status not in ("ok", "error") or not (
            body := parse_python(self._without_futures(unfinished)).body
        ):
            return
        # Indenting the text would change strings that span several lines.
        guarded = parse_python("try: ...\nexcept BaseException: pass").body[0]
        assert isinstance(guarded, ast.Try)
        guarded.body, guarded.orelse = body, parse_python(_WARN_OF_SUCCESS).body if entry.position else []
        ending = "called exit()" if entry.exited else "failed"
        self._add(
            f"# This {ending} in the session. What it had done until then stayed.\n{ast.unparse(guarded)}"
        )

    def text(self, about: str) -> str:
        """Return the file, with `about` as a comment at its top."""
        code = paragraphs(*self._parts)
        needs_ipython = any(f"def {name}(" not in code for name in set(_USES_IPYTHON.findall(code)))
        parts = [
            # Python would take "coding: x" in the first two lines for the file's encoding.
            _comment(f"Exported by langcode.\n\n{about}"),
            "\n".join(dict.fromkeys(self._futures)),
            _START_IPYTHON if needs_ipython else "",
            _DEFINE_RUN_CELL if self._needs_run_cell else "",
        ]
        return paragraphs(*parts, code) + "\n"

    def _add(self, source: str) -> None:
        if _is_only_valid_as_cell(source):
            self._needs_run_cell = True
            is_plain = "'''" not in source and "\r" not in source
            source = f"_run_cell(r'''\n{source}\n''')" if is_plain else f"_run_cell({source!r})"
        self._parts.append(source.strip("\n"))

    def _without_futures(self, source: str) -> str:
        """Take out the `from __future__` imports, which a file must begin with."""
        try:
            body = parse_python(source).body
        except SyntaxError:
            return source
        futures = [each for each in body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
        self._futures += map(ast.unparse, futures)
        return "\n".join(ast.unparse(each) for each in body if each not in futures) if futures else source


def _comment(text: str) -> str:
    return "\n".join(f"# {printable(line)}".rstrip() for line in text.splitlines())


def _as_python(code: str) -> str:
    """Turn a cell into plain Python. Magics become calls of `get_ipython()`."""
    if not _BARE_MAGIC.fullmatch(code.strip()):
        if _is_python(code):
            return code
        from IPython.core.inputtransformer2 import TransformerManager

        if _is_python(source := str(TransformerManager().transform_cell(code))):
            return source
    # Only a running shell can tell that `pip install x` is a magic.
    return f"get_ipython().run_cell({code!r}).raise_error()"


def _is_python(source: str) -> bool:
    try:
        parse_python(source)
    except SyntaxError:
        return False
    return True


def _printing_last_value(source: str) -> str:
    """Have a cell print the value of its last expression, which a kernel shows unless a semicolon follows it."""
    match parse_python(source).body:
        case [*_, ast.Expr(ast.Call(ast.Name("print")))]:
            return source
        case [*_, ast.Expr() as last]:
            lines = source.encode(errors="replace").splitlines(keepends=True)
            if not lines[(last.end_lineno or 0) - 1][last.end_col_offset :].lstrip().startswith(b";"):
                line = lines[last.lineno - 1]
                lines[last.lineno - 1] = line[: last.col_offset] + b"_shown = " + line[last.col_offset :]
                return f"{b''.join(lines).decode().rstrip()}\n{_SHOW}"
    return source


def _is_only_valid_as_cell(source: str) -> bool:
    """Whether the code has `await` or `global` outside any function."""
    if "await" not in source and "async" not in source and "global" not in source:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            compiled = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except SyntaxError:
            return True
    return bool(compiled.co_flags & inspect.CO_COROUTINE) or _has_global(parse_python(source))


def _has_global(node: ast.AST) -> bool:
    children = (each for each in ast.iter_child_nodes(node) if not isinstance(each, (ast.expr, *DEFINITIONS)))
    return isinstance(node, ast.Global) or any(map(_has_global, children))
