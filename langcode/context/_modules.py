"""Writes a Markdown page of a Python module's public signatures and docstrings."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from langcode._kernel.introspection import read_signature

_NOT_API = {"test", "tests", "testing", "conftest", "setup"}


def submodules(module: ModuleType) -> list[str]:
    """Return the full names of a package's public submodules, without importing them."""
    names = sorted(found.name for found in pkgutil.iter_modules(getattr(module, "__path__", [])))
    return [f"{module.__name__}.{name}" for name in names if name[0] != "_" and name not in _NOT_API]


def describe_module(module: ModuleType, described: dict[int, object]) -> str:
    """Return the module's page.

    Args:
        module: The module to describe.
        described: The functions and classes that are on a page already, by `id`. They are skipped, and this
            page's are added, so an object that two modules export is described once.
    """
    parts = [f"# {module.__name__}", inspect.getdoc(module)]
    for name, member in _exports(module):
        if id(member) in described:
            continue
        described[id(member)] = member
        parts += [f"## {module.__name__}.{name}", *_describe(name, member)]
        if inspect.isclass(member):
            for attribute, value in _attributes(member):
                parts += [f"### {name}.{attribute}", *_describe(attribute, value, member)]
    return "\n\n".join(filter(None, parts))


def _exports(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield the functions and classes in `__all__`, or else the public ones that the module's package defines."""
    listed = getattr(module, "__all__", None)
    for name in listed or [name for name in vars(module) if name[0] != "_"]:
        member = getattr(module, name, None)
        if callable(member) and (listed or _package(member) == module.__name__.partition(".")[0]):
            yield name, member


def _package(member: object) -> str:
    """Return the top-level package that defines `member`. A C module such as `_csv` counts as `csv`."""
    return str(getattr(member, "__module__", "")).partition(".")[0].lstrip("_")


def _attributes(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield a class's public methods and properties, except those inherited from another package."""
    for found in inspect.classify_class_attrs(cls):
        if found.name[0] == "_" or _package(found.defining_class) != _package(cls):
            continue
        if isinstance(found.object, property | functools.cached_property) or found.kind != "data":
            yield found.name, found.object


def _describe(name: str, member: Any, owner: type | None = None) -> list[str | None]:
    """Return a code block with the member's signature, followed by its docstring."""
    if isinstance(member, property | functools.cached_property):
        return [f"```python\n{name}  # a property\n```", inspect.getdoc(member)]
    decorator = f"@{type(member).__name__}\n" if isinstance(member, classmethod | staticmethod) else ""
    if decorator:
        member = getattr(owner, name)
    is_async = inspect.iscoroutinefunction(member)
    keyword = "class" if inspect.isclass(member) else "async def" if is_async else "def"
    signature = _signature(member)
    doc = inspect.getdoc(member)
    if doc and inspect.isclass(member):
        # Python uses the signature as the docstring of a dataclass that has none. Do not show it twice.
        own = None if doc.startswith(f"{member.__name__}(") and "\n" not in doc else doc
        doc = "\n\n".join(filter(None, [own, _constructor_doc(member)]))
    return [f"```python\n{decorator}{keyword} {name}{signature}\n```", doc]


def _constructor_doc(cls: type) -> str:
    constructor = vars(cls).get("__init__")
    return inspect.cleandoc(constructor.__doc__ or "") if inspect.isfunction(constructor) else ""


class _Unquoted(str):
    """A string annotation that a signature prints without quotes."""

    __repr__ = str.__str__


def _signature(member: Any) -> str:
    def shown(annotation: object) -> object:
        return _Unquoted(annotation) if isinstance(annotation, str) else annotation

    try:
        signature = read_signature(member)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return "(...)"
    signature = signature.replace(
        parameters=[
            each.replace(annotation=shown(each.annotation)) for each in signature.parameters.values()
        ],
        return_annotation=signature.empty if inspect.isclass(member) else shown(signature.return_annotation),
    )
    # A memory address in a default value's repr differs in each process. It would change the prompt, and so
    # defeat the model server's prompt cache.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(signature))
