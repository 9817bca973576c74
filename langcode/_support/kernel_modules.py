"""Sends a kernel the modules of `langcode._kernel` that a request needs. `_kernel/loader.py` is the kernel's side.

The host keeps no record of what a kernel has, since a restore or another client can change that. A kernel that lacks
a module says which ones it has, and the request is made again with the rest. They go as bytecode if the kernel has
the host's version of Python, and otherwise as source.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.util
import marshal
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Calls = Sequence[tuple[str, str, str]]

_ROOT = Path(__file__).parents[1] / "_kernel"
_LENT = ("cloudpickle",)
"""Pure-Python packages that kernel-side code may import. A kernel that lacks one gets the host's copy."""
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) import (\([^)]*|.*)|import ([\w.]+))", re.M)
"""Finds import statements. Parsing the modules for them would hold up a program's first attempt by 0.3 s."""
_BYTECODE_VERSION = "__import__('importlib.util').util.MAGIC_NUMBER.hex()"


async def ask(
    evaluate: Callable[[str], Awaitable[Any]], modules: list[str], calls: Calls, *, is_first: bool
) -> Any:
    """Have the kernel answer the calls, which need these modules. With `is_first`, they are sent at once."""
    if not is_first:
        answer = await evaluate(_expression(f"__import__('sys').modules.get({_package()!r})", modules, calls))
        if not isinstance(answer, str):
            return answer
        version, *present = answer.split(" ")
        loader = _loading(modules, present, as_bytecode=version == importlib.util.MAGIC_NUMBER.hex())
        # The answer is text again only if the kernel was replaced in between.
        if not isinstance(answer := await evaluate(_expression(loader, modules, calls)), str):
            return answer
    return await evaluate(with_sources(modules, calls))


def with_sources(modules: list[str], calls: Calls) -> str:
    """An expression that makes the calls in any kernel, since it holds the source of all that they need."""
    return _expression(_loading(modules, [], as_bytecode=False), modules, calls)


def _expression(loader: str, modules: list[str], calls: Calls) -> str:
    """Python whose value is the list of answers.

    If a module is lacking, its value is text: the version of the kernel's bytecode, and the modules that it has.
    """
    answers = f"loader and loader.call_all(__import__('builtins').globals(), {modules!r}, {calls!r})"
    lacking = f"' '.join([{_BYTECODE_VERSION}, *(loader.present if loader else ())])"
    return f"(lambda loader: {answers} or {lacking})({loader})"


@functools.cache
def _package() -> str:
    """The name of `_kernel` in a kernel. It depends on the code, as another version of langcode may be there too."""
    digest = hashlib.sha256()
    for path in sorted(_ROOT.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"_langcode_{digest.hexdigest()[:8]}"


def _loading(modules: list[str], present: list[str], *, as_bytecode: bool) -> str:
    """An expression that adds these modules to a kernel that has those in `present`. Its value is the loader.

    Bytecode spares every new kernel the compiling, which would be most of the time of an agent's first attempt.
    """
    # What a kernel says is not trusted, so only the names of real modules are followed.
    present = sorted(_module_names().intersection(present)) if present else []
    had = _with_imports(present)
    sources = {
        name: _bytecode(name, path) if as_bytecode else path.read_text("utf-8")
        for name, path in _with_imports([*modules, "answering"]).items()
        if name not in had
    }
    loader = (_ROOT / "loader.py").read_text("utf-8")
    run = f"b.exec(b.compile({loader!r}, '<langcode>/loader.py', 'exec'), scope)"
    load = f"scope['load']({_package()!r}, {sources!r}, {[*modules, 'answering']!r}, {present!r})"
    return f"(lambda b, scope: {run} or {load})(__import__('builtins'), {{}})"


@functools.cache
def _module_names() -> frozenset[str]:
    return frozenset(".".join(path.relative_to(_ROOT).with_suffix("").parts) for path in _ROOT.rglob("*.py"))


def _with_imports(modules: Iterable[str]) -> dict[str, Path]:
    """The files of these modules and of all that they import, by the names that they have in a kernel."""
    found: dict[str, Path] = {}
    pending = [f"{_package()}.{module}" for module in modules]
    while pending:
        name = pending.pop()
        if name not in found and (path := _path_of(name)) is not None:
            found[name] = path
            pending += _imports_of(name, path)
    return found


@functools.cache
def _bytecode(name: str, path: Path) -> bytes:
    filename = f"<langcode>/{name.replace('.', '/')}.py"  # As the loader names a module's file.
    code = compile(path.read_bytes(), filename, "exec", dont_inherit=True, optimize=0)
    return base64.b64encode(zlib.compress(marshal.dumps(code), level=1))


@functools.cache
def _imports_of(name: str, path: Path) -> list[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    return list(_imported(path.read_text("utf-8"), package))


@functools.cache
def _path_of(name: str) -> Path | None:
    """The file of a module that is to be sent. langcode's packages are not: the loader makes empty ones."""
    top, *parts = name.split(".")
    if top == _package():
        path = _ROOT.joinpath(*parts).with_suffix(".py")
    elif top in _LENT and (spec := importlib.util.find_spec(top)) is not None and spec.origin:
        path = Path(spec.origin).parent.joinpath(*parts or ["__init__"]).with_suffix(".py")
    else:
        return None
    return path if path.is_file() else None


def _imported(source: str, package: str) -> Iterator[str]:
    """Every name that an import in the source could refer to a module by."""
    for source_name, members, plain in _IMPORT.findall(source):
        module = importlib.util.resolve_name(source_name or plain, package)
        yield from (module, *(f"{module}.{member}" for member in re.findall(r"\w+", members)))
