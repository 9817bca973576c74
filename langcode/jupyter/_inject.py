"""The one way to load langcode's own code into a running kernel, and to call it.

The kernel may be on another machine, without langcode, so modules travel as source: once for each kernel, with
all that they import by relative name. `kernel/loader.py` makes them importable there.

A target names a function from the `langcode` package, as in "agent.kernel.hints:main". It is called with the
kernel's namespace, and then with the arguments by keyword. Arguments and results are JSON data.
"""

import ast
import functools
import hashlib
import importlib.util
import json
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from langcode.errors import KernelError

_ROOT = Path(__file__).parents[1]
_LENT = ("cloudpickle",)
"""Pure-Python packages that kernel-side code may import. A kernel that lacks one gets the host's copy."""


async def call(
    evaluate: Callable[[str], Awaitable[Any]],
    target: str,
    arguments: dict[str, Any],
    uses: tuple[str, ...] = (),
) -> Any:
    """Call a function in the kernel that `evaluate` reaches. `uses` names modules that it imports by name."""
    for with_sources in (False, True):
        match await evaluate(expression(target, arguments, uses, with_sources=with_sources)):
            case [result]:
                return result
    raise KernelError("The kernel could not load langcode's own code.")


def expression(
    target: str, arguments: dict[str, Any], uses: tuple[str, ...] = (), *, with_sources: bool
) -> str:
    """Python for the call. Its value is a list of the result, or None if the kernel lacks the sources."""
    package, modules = _package(), (target.partition(":")[0], *uses)
    loader = f"__import__('sys').modules.get({package!r})"
    if with_sources:
        loader = _loading(modules)
    given = f"__import__('builtins').globals(), {target!r}, {modules!r}, {json.dumps(arguments)!r}"
    return f"(lambda loader, *given: loader and loader.call(*given))({loader}, {given})"


@functools.cache
def _package() -> str:
    """Named for its content, since another version of langcode may have used the same kernel."""
    digest = hashlib.sha256()
    for folder in sorted(_ROOT.glob("*/kernel")):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"_langcode_{digest.hexdigest()[:8]}"


@functools.cache
def _loading(modules: tuple[str, ...]) -> str:
    """An expression that gives the kernel these modules. Its value is the loader."""
    sources: dict[str, str] = {}
    pending = [f"{_package()}.{module}" for module in modules]
    while pending:
        name = pending.pop()
        if name not in sources and (path := _path_of(name)) is not None:
            sources[name] = path.read_text("utf-8")
            home = name if path.stem == "__init__" else name.rpartition(".")[0]
            pending += _imported(sources[name], home)
    loader = (_ROOT / "jupyter" / "kernel" / "loader.py").read_text("utf-8")
    run = f"b.exec(b.compile({loader!r}, '<langcode>/loader.py', 'exec'), scope)"
    return f"(lambda b, scope: {run} or scope['load']({_package()!r}, {sources!r}))(__import__('builtins'), {{}})"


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
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
