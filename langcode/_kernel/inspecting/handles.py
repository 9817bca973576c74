"""Finding the kernel's database connections and their passwords, without running any of the values' code.

A *handle* is a connection of sqlite3, DuckDB, psycopg or PyMySQL, or a SQLAlchemy engine, connection or session.
Every survey makes this search, so it is bounded, and `connections.py` is loaded only if it finds something.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..introspection import INFRASTRUCTURE_PACKAGES, is_a, library_class, package_of
from . import secrets

_DEPTH = 3
_ITEMS_SEARCHED = 200
_VALUES_SEARCHED = 5_000
"""How many values are looked at on each level below the variables themselves."""
_TEXT_CHARS = 5_000
_NOT_ENTERED = {*INFRASTRUCTURE_PACKAGES, "builtins", "numpy", "pandas", "polars", "pyarrow", "matplotlib"}
_HANDLES = {
    "sqlite3": [("sqlite3", "Connection")],
    "DuckDB": [("duckdb", "DuckDBPyConnection")],
    "psycopg": [("psycopg", "Connection"), ("psycopg", "AsyncConnection")],
    "psycopg2": [("psycopg2.extensions", "connection")],
    "PyMySQL": [("pymysql.connections", "Connection")],
    "SQLAlchemy": [
        ("sqlalchemy.engine", "Engine"),
        ("sqlalchemy.engine", "Connection"),
        ("sqlalchemy.orm", "Session"),
    ],
}
_CURSORS = [("sqlite3", "Cursor"), ("psycopg", "Cursor"), ("psycopg2.extensions", "cursor")]
_PLACES = {"host", "hostname", "server", "dsn", "dbname", "database", "db"}


def library_of(kind: type) -> str | None:
    """Return the library's name if a class is that of a handle."""
    return next((library for library, names in _HANDLES.items() if issubclass(kind, _classes(names))), None)


def _classes(names: list[tuple[str, str]]) -> tuple[Any, ...]:
    return tuple(library_class(module, name) for module, name in names)


def search(variables: dict[str, Any], depth: int = _DEPTH) -> tuple[dict[str, Any], list[str]]:
    """Return the handles by an expression that gives each, such as `shop.engine`, and all database passwords.

    Handles that are variables come first, in the order given, and then those that are inside other values.
    """
    handles: dict[str, Any] = {}
    passwords: list[str] = []
    seen: set[int] = set()
    handle_classes = tuple(map(_classes, _HANDLES.values()))
    level = list(variables.items())
    for _ in range(depth + 1):
        below: list[tuple[str, Any]] = []
        for source, value in level:
            if type(value) is str:
                passwords += secrets.passwords_in(value[:_TEXT_CHARS])
                continue
            if id(value) in seen or is_a(value, (int, float)):
                continue
            seen.add(id(value))
            with contextlib.suppress(Exception):  # A closed connection may refuse to give its password.
                if is_a(value, handle_classes):
                    handles[source] = value
                    passwords += _passwords_of_handle(value)
                else:
                    passwords += _passwords_of_settings(value)
                    if len(below) < _VALUES_SEARCHED:
                        below += itertools.islice(_members(source, value), _ITEMS_SEARCHED)
        level = below
    return handles, secrets.with_url_forms(passwords)


def _members(source: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, dict):
        items = itertools.islice(dict.items(value), _ITEMS_SEARCHED)
        yield from ((f"{source}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif is_a(value, (list, tuple)):
        items_in_order = (list if is_a(value, list) else tuple).__iter__(value)
        yield from ((f"{source}[{at}]", item) for at, item in enumerate(items_in_order))
    elif is_a(value, _classes(_CURSORS)):
        yield f"{source}.connection", value.connection
    elif is_a(value, library_class("sqlalchemy.ext.asyncio", "AsyncEngine")):
        yield f"{source}.sync_engine", value.sync_engine
    else:
        attributes = _attributes(value).items()
        yield from ((f"{source}.{name}", item) for name, item in attributes if not name.startswith("__"))


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of an object, or of a module or class of the user's, such as `settings`."""
    if is_a(value, (types.ModuleType, type)):
        module = sys.modules.get(value.__module__) if is_a(value, type) else value
        about = object.__getattribute__(module, "__dict__")
        path = str(about.get("__file__"))
        is_local = (
            path.startswith(os.getcwd()) and "-packages" not in path and not path.startswith(sys.base_prefix)
        )
        if not is_local and not (is_a(value, type) and about["__name__"] == "__main__"):
            return {}
    elif package_of(type(value)) in _NOT_ENTERED:
        return {}
    try:
        return dict(itertools.islice(object.__getattribute__(value, "__dict__").items(), _ITEMS_SEARCHED))
    except AttributeError:
        return {}


def _passwords_of_handle(handle: Any) -> Iterator[str]:
    library = library_of(type(handle))
    if library == "SQLAlchemy":
        from ..databases import alchemy

        for engine in alchemy.engines_of(handle):
            yield from _passwords_of_settings(engine.url)
            positional, named = alchemy.connect_arguments(engine) or ([], {})
            yield from _passwords_among(named)
            yield from secrets.passwords_in("\n".join(each for each in positional if type(each) is str))
            # The driver may have got its password from elsewhere, such as a `creator` or the file `.pgpass`.
            for connection in alchemy.connections_of([handle, engine]):
                yield from _passwords_of_handle(connection)
    elif library in ("psycopg", "psycopg2"):
        yield handle.info.password or ""
    elif library == "PyMySQL":
        yield handle.password.decode("latin1")


def _passwords_of_settings(value: Any) -> Iterator[str]:
    """Yield the passwords in a SQLAlchemy URL, or in a dict or an object that also names a server."""
    if is_a(value, library_class("sqlalchemy.engine", "URL")):
        yield str(value.password or "")
        yield from _passwords_among(value.query)
    else:
        settings = (
            dict(itertools.islice(dict.items(value), _ITEMS_SEARCHED))
            if is_a(value, dict)
            else _attributes(value)
        )
        if any(type(key) is str and key.lower().rpartition("_")[2] in _PLACES for key in settings):
            yield from _passwords_among(settings)


def _passwords_among(settings: Any) -> Iterator[str]:
    for key, value in settings.items():
        if type(key) is str and type(value) is str:
            yield from (
                [value] if secrets.PASSWORD_NAME.search(key) else secrets.passwords_in(value[:_TEXT_CHARS])
            )
