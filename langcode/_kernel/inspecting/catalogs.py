"""Reading a database's tables, columns and keys from its catalog, in a few queries however many tables it has.

Each `read_` function is given `run`, which runs a query and returns its rows. `connections.py` decides on which
connection, and `schemas.py` puts the result into words.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Run = Callable[[str], list[Any]]
Name = tuple[str, ...]
"""The parts of a table's full name, such as its schema and its own name."""

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_INFORMATION_SCHEMA = "SELECT table_schema, table_name, column_name FROM information_schema.columns"

_DUCKDB_COLUMNS = """SELECT database_name, schema_name, table_name,
        table_oid IN (SELECT view_oid FROM duckdb_views()), column_name, data_type
    FROM duckdb_columns() WHERE database_name != 'system' AND (NOT internal OR database_name = 'temp')
    ORDER BY database_name, schema_name, table_name, column_index"""
_DUCKDB_KEYS = """SELECT database_name, schema_name, table_name, constraint_column_names,
        referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')"""

# These take no lock on any table, as `pg_get_constraintdef` would. So they never wait for someone's `ALTER TABLE`.
_POSTGRESQL_COLUMNS = """SELECT n.nspname, c.relname, c.relkind IN ('v', 'm'), a.attname,
        pg_catalog.format_type(a.atttypid, a.atttypmod)
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm') AND NOT c.relispartition
        AND n.nspname !~ '^pg_' AND n.nspname != 'information_schema'
        AND pg_catalog.has_schema_privilege(n.oid, 'USAGE')
        AND pg_catalog.has_column_privilege(c.oid, a.attnum, 'SELECT, INSERT, UPDATE')
    ORDER BY n.nspname, c.relname, a.attnum"""
_POSTGRESQL_KEYS = """SELECT n.nspname, c.relname, k.conname, a.attname, fn.nspname, fc.relname, fa.attname
    FROM pg_catalog.pg_constraint k
    CROSS JOIN LATERAL unnest(k.conkey, k.confkey) WITH ORDINALITY AS part(own, other, place)
    JOIN pg_catalog.pg_class c ON c.oid = k.conrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum = part.own
    LEFT JOIN pg_catalog.pg_class fc ON fc.oid = k.confrelid
    LEFT JOIN pg_catalog.pg_namespace fn ON fn.oid = fc.relnamespace
    LEFT JOIN pg_catalog.pg_attribute fa ON fa.attrelid = fc.oid AND fa.attnum = part.other
    WHERE k.contype IN ('p', 'f') AND fc.relispartition IS NOT TRUE
    ORDER BY k.oid, part.place"""

_MYSQL_OWN = "table_schema NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys')"
_MYSQL_COLUMNS = f"""SELECT table_schema, table_name, column_name, column_type FROM information_schema.columns
    WHERE {_MYSQL_OWN} ORDER BY table_schema, table_name, ordinal_position"""
_MYSQL_VIEWS = f"SELECT table_schema, table_name FROM information_schema.views WHERE {_MYSQL_OWN}"
_MYSQL_KEYS = f"""SELECT table_schema, table_name, constraint_name, column_name,
        referenced_table_schema, referenced_table_name, referenced_column_name
    FROM information_schema.key_column_usage
    WHERE {_MYSQL_OWN} AND (constraint_name = 'PRIMARY' OR referenced_table_name IS NOT NULL)
    ORDER BY ordinal_position"""


@dataclass
class ForeignKey:
    """Columns that refer to another table. With no `target_columns`, they refer to its primary key."""

    target: Name
    columns: list[str] = field(default_factory=list)
    target_columns: list[str] = field(default_factory=list)


@dataclass
class CatalogTable:
    """A table or a view. `columns` gives each column's type, and `foreign_keys` each key by its name or number."""

    name: Name
    is_view: bool
    columns: dict[str, str] = field(default_factory=dict)
    primary_key: list[str] = field(default_factory=list)
    foreign_keys: dict[Any, ForeignKey] = field(default_factory=dict)


@dataclass
class DatabaseCatalog:
    """What one database holds.

    Attributes:
        dialect: "SQLite", "DuckDB", "PostgreSQL" or "MySQL".
        spell: Writes a name as a query must, which may be in quotes.
        listing: A query that lists the columns of all tables.
        implied: The first parts of a table's full name that a query can leave out, the longest first.
        tables: The tables and views, by their full names.
    """

    dialect: str
    spell: Callable[[str], str]
    listing: str = _INFORMATION_SCHEMA
    implied: list[Name] = field(default_factory=list)
    tables: dict[Name, CatalogTable] = field(default_factory=dict)

    def spell_table(self, name: Name) -> str:
        """Write a table's name as a query must, such as `sales."Order lines"`."""
        start = next((len(each) for each in self.implied if name[: len(each)] == each), 0)
        return ".".join(map(self.spell, name[start:]))

    def add_columns(self, rows: Iterable[Any]) -> None:
        """Add rows of: the parts of a table's name, whether it is a view, a column, and the column's type."""
        for *parts, is_view, column, kind in rows:
            name = tuple(parts)
            if name not in self.tables:
                self.tables[name] = CatalogTable(name, bool(is_view))
            self.tables[name].columns[column] = kind

    def add_keys(self, rows: Iterable[Any]) -> None:
        """Add rows of: a schema, a table, a key, its column, and the schema, table and column that it refers to.

        For a primary key, the last three are None.
        """
        for schema, name, key, column, target_schema, target, target_column in rows:
            if (table := self.tables.get((schema, name))) is None:
                continue
            if target is None:
                table.primary_key.append(column)
            else:
                foreign = table.foreign_keys.setdefault(key, ForeignKey((target_schema, target)))
                foreign.columns.append(column)
                if target_column is not None:
                    foreign.target_columns.append(target_column)


def in_quotes(text: str, quote: str = '"') -> str:
    """Quote a name for SQL, or with `quote="'"` a string."""
    return quote + text.replace(quote, quote * 2) + quote


def read_sqlite(runs: dict[str, Run]) -> DatabaseCatalog:
    """Read a SQLite database. `runs` has the way to query each schema, such as `main` and `temp`."""
    catalog = DatabaseCatalog("SQLite", _spell_for_sqlite, "SELECT name, sql FROM sqlite_master", [("main",)])
    for schema, run in runs.items():
        items = f"{in_quotes(schema)}.sqlite_master m"
        text = in_quotes(schema, "'")
        is_own = "m.type IN ('table', 'view') AND m.name NOT GLOB 'sqlite_*'"
        columns = f"FROM {items}, pragma_table_xinfo(m.name, {text}) c WHERE {is_own} AND c.hidden != 1"
        # A `+` makes a column an expression, to which a connection's `detect_types` applies no converter.
        select = f"SELECT {text}, +m.name, m.type = 'view', c.name, c.type {columns}"
        catalog.add_columns(run(f"{select} AND m.rootpage > 0 ORDER BY m.name, c.cid"))
        # A view of a dropped table, or a virtual table whose module is missing, would fail a query for all of them.
        for (number,) in run(f"SELECT +m.rowid FROM {items} WHERE {is_own} AND NOT ifnull(m.rootpage, 0)"):
            with contextlib.suppress(Exception):
                catalog.add_columns(run(f"{select} AND m.rowid = {int(number)} ORDER BY c.cid"))
        primary = f"SELECT {text}, +m.name, NULL, c.name, NULL, NULL, NULL {columns} AND m.rootpage > 0"
        catalog.add_keys(run(f"{primary} AND c.pk ORDER BY c.pk"))
        catalog.add_keys(
            run(
                f"""SELECT {text}, +m.name, k.id, k."from", {text}, k."table", k."to"
                FROM {items}, pragma_foreign_key_list(m.name, {text}) k
                WHERE {is_own} AND m.rootpage > 0 ORDER BY k.seq"""
            )
        )
    return catalog


@functools.lru_cache(4096)
def _spell_for_sqlite(name: str) -> str:
    """SQLite has no query for its reserved words, so this tries the name on an empty database."""
    import sqlite3

    if _PLAIN_NAME.fullmatch(name):
        with contextlib.closing(sqlite3.connect(":memory:")) as empty, contextlib.suppress(sqlite3.Error):
            if empty.execute(f"SELECT {name} FROM (SELECT 'it' AS {in_quotes(name)})").fetchall() == [
                ("it",)
            ]:
                return name
    return in_quotes(name)


def read_duckdb(run: Run) -> DatabaseCatalog:
    """Read a DuckDB database, with those that are attached to it."""
    query = (
        "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')"
    )
    reserved = {word for (word,) in run(query)}

    def spell(name: str) -> str:
        return name if _PLAIN_NAME.fullmatch(name) and name.lower() not in reserved else in_quotes(name)

    ((database, schema),) = run("SELECT current_database(), current_schema()")
    catalog = DatabaseCatalog("DuckDB", spell, implied=[(database, schema), (database,), ("temp", "main")])
    catalog.add_columns(run(_DUCKDB_COLUMNS))
    try:
        keys = run(_DUCKDB_KEYS)
    except Exception as error:
        if type(error).__name__ != "BinderException":
            raise
        keys = []  # Before DuckDB 1.1, the catalog does not say what a key refers to.
    for number, (database, schema, name, columns, target, target_columns) in enumerate(keys):
        if (table := catalog.tables.get((database, schema, name))) is None:
            continue
        if target is None:
            table.primary_key = columns
        else:
            table.foreign_keys[number] = ForeignKey((database, schema, target), columns, target_columns)
    return catalog


def read_postgresql(run: Run) -> DatabaseCatalog:
    """Read the tables of a PostgreSQL database that the user may use. Partitions are left out."""
    query = "SELECT word FROM pg_catalog.pg_get_keywords() WHERE catcode IN ('R', 'T')"
    reserved = {word for (word,) in run(query)}

    def spell(name: str) -> str:
        is_plain = _PLAIN_NAME.fullmatch(name) and name == name.lower() and name not in reserved
        return name if is_plain else in_quotes(name)

    catalog = DatabaseCatalog("PostgreSQL", spell)
    catalog.add_columns(run(_POSTGRESQL_COLUMNS))
    catalog.add_keys(run(_POSTGRESQL_KEYS))
    _imply_only_schema(catalog, run("SELECT current_schema()")[0][0])
    return catalog


def read_mysql(run: Run) -> DatabaseCatalog:
    """Read the databases of a MySQL or MariaDB server that the user may use."""
    catalog = DatabaseCatalog("MySQL", functools.partial(in_quotes, quote="`"))
    views = set(map(tuple, run(_MYSQL_VIEWS)))
    catalog.add_columns((*row[:2], tuple(row[:2]) in views, *row[2:]) for row in run(_MYSQL_COLUMNS))
    catalog.add_keys(run(_MYSQL_KEYS))
    _imply_only_schema(catalog, run("SELECT database()")[0][0])
    return catalog


def _imply_only_schema(catalog: DatabaseCatalog, current: str) -> None:
    """With several schemas, names are written in full, since the user's connection may have switched to another."""
    if {schema for schema, _ in catalog.tables} == {current}:
        catalog.implied = [(current,)]
