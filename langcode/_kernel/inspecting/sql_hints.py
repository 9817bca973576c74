"""Hints for an SQL statement that named a table or a column which the database lacks: the real names, closest first."""

from __future__ import annotations

import difflib
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..databases import duckdb
from ..introspection import package_of, user_variables
from ..reachability import all_code
from . import connections, handles, schemas
from .catalogs import CatalogTable, DatabaseCatalog

_LIST_CHARS = 450
_TABLES_SHOWN = 3
_NAMES_COMPARED = 20_000
_DRIVERS = {
    "sqlite3": "SQLite",
    "duckdb": "DuckDB",
    "_duckdb": "DuckDB",
    "psycopg": "PostgreSQL",
    "psycopg2": "PostgreSQL",
    "pymysql": "MySQL",
    "MySQLdb": "MySQL",
}
_MESSAGES = {
    "SQLite": [
        "no such table: (?P<table>.+)",
        '(?:no such column:|has no column named) "?(?P<column>[^"\n]+)',
    ],
    "DuckDB": [
        'Table with name "?(?P<table>.+?)"? does not exist',
        '(?:Referenced (?:update )?column|have a column (?:named|with name)) "?(?P<column>.+?)(?:"| not found)',
        'Column "(?P<column>.+?)" does not exist on',
    ],
    "MySQL": ["Table '(?P<table>.+?)' doesn't exist", "Unknown column '(?P<column>.+?)' in"],
    "": ["^Table (?P<table>.+) not found$"],  # From `pandas.read_sql_table`.
}
"""These have no error code that tells a wrong name from other faults, or give the name only in the message."""
_POSTGRESQL_CODES = {"42P01": "table", "42703": "column"}
_POSTGRESQL_NAME = re.compile(r'["«»]\s*(.+?)\s*["«»]|(\w+\.\w+)')
"""The server's messages may be in any language."""


class WrongName(NamedTuple):
    """What a database has refused. `kind` is "table" or "column", and `dialect` is empty if it is not known."""

    dialect: str
    kind: str
    name: str


def for_error(
    error: BaseException, frame: FrameType, values: dict[str, Any], passwords: list[str]
) -> Iterator[str]:
    """Yield hints if a database raised the error or one of its causes.

    Args:
        error: The exception.
        frame: The frame of the failing statement.
        values: The values in that statement, by their source.
        passwords: What to mask.
    """
    causes = list(_causes(error))
    wrong = next(filter(None, map(_wrong_name, reversed(causes))), None)
    if wrong is None:
        return
    constants = [each for code in all_code(frame.f_code) for each in code.co_consts if isinstance(each, str)]
    # SQLAlchemy and pandas put the statement in their errors. With other libraries it is among the code's strings.
    texts = [*map(str, causes), *constants, *(each for each in values.values() if isinstance(each, str))]
    found = _handles_used(error, frame, values, wrong.dialect)
    for source, reading in connections.read_all(found, passwords).items():
        if reading.catalog is not None:
            yield from _real_names(source, reading.catalog, wrong, "\n".join(texts))
            yield from filter(None, [reading.remark])
        yield from filter(None, [connections.advise_on_failed_transaction(source, found[source])])
    # A `with` block may have closed the connection, which the statement opened by the file's name.
    for path in [] if found else filter(os.path.isfile, constants):
        if schemas.dialect_of_file(path) == wrong.dialect:
            with schemas.open_file(path) as (catalog, _, _):
                yield from _real_names(path, catalog, wrong, "\n".join(texts))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _wrong_name(error: BaseException) -> WrongName | None:
    dialect = _DRIVERS.get(package_of(type(error)), "")
    if dialect == "PostgreSQL":
        report: Any = getattr(error, "diag", None)
        kind = _POSTGRESQL_CODES.get(getattr(report, "sqlstate", ""))
        # The same code is given for a table that exists, but that the query's FROM lacks.
        if kind is None or report.source_function == "errorMissingRTE":
            return None
        named = _POSTGRESQL_NAME.search(report.message_primary)
        return WrongName(dialect, kind, named[1] or named[2]) if named else None
    if type(error).__name__ == "NoSuchTableError":
        return WrongName("", "table", str(error))
    for pattern in _MESSAGES[dialect]:
        if found := re.search(pattern, str(error)):
            return WrongName(dialect, str(found.lastgroup), found[1])
    return None


def _handles_used(
    error: BaseException, frame: FrameType, values: dict[str, Any], dialect: str
) -> dict[str, Any]:
    """Return the handles that the statement names, or else those in the calls that it made, or else the kernel's."""
    in_calls: dict[str, Any] = {}
    for called, _ in traceback.walk_tb(error.__traceback__):
        if called.f_globals is not frame.f_globals and not in_calls:
            for handle in list(handles.search(dict(called.f_locals), 0)[0].values())[:1]:
                in_calls["The database"] = handle
    in_kernel = handles.search({**user_variables(frame.f_globals), **frame.f_locals})[0]
    named = {id(handle): source for source, handle in in_kernel.items()}
    in_calls = {named.get(id(handle), source): handle for source, handle in in_calls.items()}
    in_statement = handles.search(values)[0]
    if dialect == "DuckDB" and (default := duckdb.default_connection()) is not None:
        in_kernel = {"duckdb": default, **in_kernel}
    for found in (in_statement, in_calls, in_kernel):
        fitting = {
            source: each for source, each in found.items() if dialect in ("", *connections.dialects_of(each))
        }
        if fitting:
            # A closed connection of SQLAlchemy still has its engine.
            usable = [
                (source, handle)
                for source, handle in fitting.items()
                if handles.library_of(type(handle)) == "SQLAlchemy" or not connections.is_closed(handle)
            ]
            return dict(usable[:2])
    return {}


def _real_names(source: str, catalog: DatabaseCatalog, wrong: WrongName, statement: str) -> Iterator[str]:
    wanted = wrong.name.rpartition(".")[2]
    tables = list(catalog.tables.values())
    if wrong.kind == "table":
        closeness = _closeness(wanted, (table.name[-1] for table in tables))
        tables.sort(key=lambda table: -closeness.get(table.name[-1], 0))
        names = _listed([catalog.spell_table(table.name) for table in tables])
        yield (
            f"{source} has these tables, the closest to {wrong.name!r} first: {names}."
            if tables
            else f"{source} has no tables."
        )
        used = tables[:1]
    else:
        used = [table for table in tables if _is_named_in(statement, table.name[-1])]
        # Of tables with one name in several schemas, those whose schema is named too come first.
        used.sort(key=lambda table: not _is_named_in(statement, table.name[-2]))
    closeness = _closeness(wanted, (column for table in used or tables for column in table.columns))
    for table in used[:_TABLES_SHOWN]:
        columns, order = list(table.columns), ""
        if wrong.kind == "column":
            columns.sort(key=lambda column: -closeness.get(column, 0))
            order = f", the closest to {wanted!r} first"
        yield f"The columns of {catalog.spell_table(table.name)}{order}: {_listed(list(map(catalog.spell, columns)))}."
    if wrong.kind == "column":
        yield from _columns_elsewhere(catalog, used, wanted, {} if used else closeness)


def _columns_elsewhere(
    catalog: DatabaseCatalog, used: list[CatalogTable], wanted: str, closeness: dict[str, float]
) -> Iterator[str]:
    """Name other tables' columns that have the wanted name, or a close one. Tables joined to those used come first."""
    used_names = {table.name for table in used}
    targets = {key.target for table in used for key in table.foreign_keys.values()}
    found = [
        (table, column)
        for table in catalog.tables.values()
        for column in table.columns
        if table.name not in used_names
        and (column.casefold() == wanted.casefold() or closeness.get(column, 0) > 0.6)
    ]
    found.sort(key=lambda pair: (-closeness.get(pair[1], 0), pair[0].name not in targets))
    if found:
        names = [f"{catalog.spell_table(table.name)}.{catalog.spell(column)}" for table, column in found]
        yield f"{'Other tables have' if used else 'The closest columns are'}: {_listed(names)}."


def _is_named_in(statement: str, name: str) -> bool:
    return name.casefold() in statement.casefold() and bool(
        re.search(rf"(?<!\w){re.escape(name)}(?!\w)", statement, re.I)
    )


def _closeness(wanted: str, names: Iterable[str]) -> dict[str, float]:
    """Score each name by its letters in common with the wanted one, and by its words in common."""
    words = schemas.QuestionWords(wanted)
    matcher = difflib.SequenceMatcher(b=wanted.casefold()[:200])
    scores = {}
    for name in list(dict.fromkeys(names))[:_NAMES_COMPARED]:
        matcher.set_seq1(name.casefold())
        scores[name] = matcher.ratio() + bool(words.found_in(name)) / 4
    return scores


def _listed(names: list[str]) -> str:
    return schemas.list_within(names, len(names), _LIST_CHARS)
