"""Reads and rewrites one catalog of a DuckDB connection: an attached database, or `temp`.

An *outline* lists a catalog's tables, views and so on, with a digest of each table's rows, and is used for
comparing. An *image* is the catalog's content as the bytes of a database file.
"""

from __future__ import annotations

import contextlib
import graphlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from .database import SchemaItem, check_size, literal, quoted

TEMP = "temp"
_DEFINITIONS = {
    "trigger": "trigger_name, sql FROM duckdb_triggers()",
    "index": "index_name, concat(sql, ' -- ' || comment) FROM duckdb_indexes()",
    # A view of a Python object has no definition that identifies it, so its oid is used.
    "view": """view_name, if(sql = '' OR contains(sql, '__duckdb_source_'), '-- ' || view_oid,
        concat(sql, ' -- ' || comment)) FROM (FROM duckdb_views() WHERE NOT internal)""",
    "table": "table_name, concat(sql, ' -- ' || comment) FROM duckdb_tables()",
    "sequence": "sequence_name, sql FROM duckdb_sequences()",
    "type": """type_name, concat('-- ', logical_type, labels::TEXT)
        FROM (FROM duckdb_types() WHERE NOT internal)""",
    "schema": "schema_name, '--' FROM (FROM duckdb_schemas() WHERE NOT internal AND schema_name != 'main')",
}
"""For each kind of item, the end of a query for its name and definition.

A definition that starts with `--` is good only for comparing, and cannot be run to create the item.
"""
_MACROS = """replace(function_type, 'table_macro', 'macro table'), database_name, schema_name, function_name,
    concat('-- ', parameters::TEXT, parameter_types::TEXT, macro_definition)
    FROM duckdb_functions() WHERE NOT internal"""
_DROP_ORDER = ("trigger", "index", "view", "macro table", "table", "macro", "sequence", "type", "schema")
_HASHED_EXACTLY = re.compile(
    r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|BOOLEAN|DATE|TIMESTAMP[\w ]*|DECIMAL\([\d,]*\)"
)

Key = tuple[str, str, str]
"""An item's kind, such as "table", its schema and its name."""
Outline = dict[Key, SchemaItem]


def run(connection: Any, statement: str) -> list[Any]:
    """Run a statement and return its rows. Unlike `execute`, this leaves the connection's `description` alone."""
    relation = connection.sql(statement)
    return [] if relation is None else list(relation.fetchall())


def outlines(connection: Any, catalogs: list[str]) -> dict[str, Outline]:
    """Return the outline of each of these catalogs. This reads every row."""
    selects = [f"SELECT {_MACROS}"]
    for kind, source in _DEFINITIONS.items():
        if kind != "trigger" or hasattr(connection, "abort"):  # Triggers came with DuckDB 2, as `abort` did.
            selects.append(f"SELECT '{kind}', database_name, schema_name, {source}")
    found: dict[str, Outline] = {catalog: {} for catalog in catalogs}
    columns = _columns(connection)
    for kind, catalog, schema, name, sql in run(connection, " UNION ALL ".join(selects) + " ORDER BY ALL"):
        if catalog not in found:
            continue
        overload = found[catalog].get((kind, schema, name), SchemaItem("")).definition
        item = SchemaItem(overload + sql)
        if kind == "table":
            item = SchemaItem(
                sql, *_digest(connection, quoted(catalog, schema, name), columns[catalog, schema, name])
            )
        found[catalog][kind, schema, name] = item
    return found


def _columns(connection: Any) -> dict[tuple[str, str, str], list[tuple[str, str]]]:
    """Return the names and types of each table's columns, by its catalog, schema and name."""
    query = """SELECT database_name, schema_name, table_name, list([column_name, data_type] ORDER BY column_index)
        FROM duckdb_columns() WHERE NOT internal OR database_name = 'temp' GROUP BY ALL"""
    return {(catalog, schema, table): columns for catalog, schema, table, columns in run(connection, query)}


def _digest(connection: Any, table: str, columns: list[tuple[str, str]]) -> tuple[int, str]:
    """Return a table's number of rows, and a digest of the rows in their order.

    DuckDB's `hash` is the same for values that compare equal, such as 0.0 and -0.0, or "a" and "A" under a
    collation. So floats are hashed with their sign, and other such types as the bytes of their text.
    """
    parts = []
    for name, kind in columns:
        if _HASHED_EXACTLY.fullmatch(kind):
            parts.append(quoted(name))
        elif kind in ("DOUBLE", "FLOAT"):
            parts += [quoted(name), f"signbit({quoted(name)})"]
        else:
            parts.append(f"encode({quoted(name)}::VARCHAR)")
    hashed = f"SELECT hash(hash(row_number() OVER (), {', '.join(parts)})) AS h FROM {table}"
    ((count, total),) = run(connection, f"SELECT count(*), sum(h) FROM ({hashed})")
    return count, str(total)


@contextlib.contextmanager
def attached(connection: Any, content: bytes | None = None) -> Iterator[tuple[str, str]]:
    """Attach a temporary database file, which is empty or has an image's `content`. Gives its catalog and its path."""
    name = f"langcode_{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "image")
        if content is not None:
            with open(path, "wb") as file:
                file.write(content)
        options = "READ_WRITE, STORAGE_VERSION 'latest'" if content is None else "READ_ONLY"
        run(connection, f"ATTACH {literal(path)} AS {name} ({options})")
        try:
            yield name, path
        finally:
            run(connection, f"DETACH DATABASE IF EXISTS {name}")


def image(connection: Any, catalog: str, outline: Outline) -> bytes:
    """Return a catalog's image. That of `temp` has only the rows, since DuckDB cannot copy its definitions."""
    if not outline or (catalog == TEMP and not _tables(outline)):
        return b""
    with attached(connection) as (copy, path):
        if catalog == TEMP:
            for _, schema, name in _tables(outline):
                run(connection, f"CREATE TABLE {quoted(copy, name)} AS FROM {quoted(TEMP, schema, name)}")
        else:
            _copy(connection, catalog, copy)
        run(connection, f"DETACH {copy}")
        check_size(os.path.getsize(path))
        with open(path, "rb") as file:
            return file.read()


def _tables(outline: Outline) -> list[Key]:
    return [key for key in outline if key[0] == "table"]


def _references(connection: Any, catalog: str) -> dict[tuple[str, str], set[tuple[str, str]]]:
    """Map each table to the tables that its foreign keys refer to, with referred tables before referring ones."""
    where = f"WHERE database_name = {literal(catalog)}"
    tables = run(connection, f"SELECT schema_name, table_name FROM duckdb_tables() {where}")
    by_lower_name = {(schema, name.lower()): (schema, name) for schema, name in tables}
    parents: dict[tuple[str, str], set[tuple[str, str]]] = {table: set() for table in by_lower_name.values()}
    keys = f"duckdb_constraints() {where} AND constraint_type = 'FOREIGN KEY'"
    for schema, name, parent in run(
        connection, f"SELECT schema_name, table_name, referenced_table FROM {keys}"
    ):
        parents[schema, name].add(by_lower_name.get((schema, parent.lower()), (schema, name)))
    order = graphlib.TopologicalSorter({table: others - {table} for table, others in parents.items()})
    return {table: parents[table] for table in order.static_order()}


def _copy(connection: Any, source: str, target: str) -> None:
    """Copy one catalog into another. Tables are filled one by one, since `COPY FROM DATABASE` ignores foreign keys."""
    run(connection, f"COPY FROM DATABASE {quoted(source)} TO {quoted(target)} (SCHEMA)")
    for table, parents in _references(connection, source).items():
        _fill(connection, (source, *table), (target, *table), one_by_one=table in parents)


def _fill(connection: Any, source: tuple[str, ...], target: tuple[str, ...], *, one_by_one: bool) -> None:
    """Copy a table's rows.

    A table that refers to itself needs `one_by_one`: a row can refer only to rows from earlier statements.
    """
    columns = ", ".join(map(quoted, _stored_columns(connection, target)))
    insert = f"INSERT INTO {quoted(*target)} ({columns}) SELECT {columns} FROM {quoted(*source)}"
    if not one_by_one:
        run(connection, insert)
        return
    for (rowid,) in run(connection, f"SELECT rowid FROM {quoted(*source)}"):
        run(connection, f"{insert} WHERE rowid = {rowid:d}")


def _stored_columns(connection: Any, table: tuple[str, ...]) -> list[str]:
    """Return the columns of a table that are not generated.

    `duckdb_columns` lists a generated column's expression as its default and `DESCRIBE` does not, which gives it
    away.
    """
    where = f"(database_name, schema_name, table_name) = ({', '.join(map(literal, table))})"
    defaults = dict(
        run(connection, f"SELECT column_name, column_default FROM duckdb_columns() WHERE {where}")
    )
    described = run(connection, f"DESCRIBE {quoted(*table)}")
    return [name for name, *_, default, _ in described if default is not None or defaults[name] is None]


def _drop(connection: Any, catalog: str, keys: list[Key]) -> None:
    children_first = list(reversed(_references(connection, catalog)))

    def drop_order(key: Key) -> tuple[int, int]:
        return _DROP_ORDER.index(key[0]), children_first.index(key[1:]) if key[0] == "table" else 0

    for kind, schema, name in sorted(keys, key=drop_order):
        if kind != "trigger":  # A trigger is dropped with its table.
            path = (catalog, name) if kind == "schema" else (catalog, schema, name)
            run(connection, f"DROP {kind} IF EXISTS {quoted(*path)} CASCADE")


def rewrite(connection: Any, catalog: str, have: Outline, source: str | None) -> None:
    """Replace a catalog's content with that of the attached image `source`, or with nothing if that is None.

    `have` is the catalog's present outline. Pass a spare cursor in a transaction, as this changes its search
    path.
    """
    _drop(connection, catalog, list(have))
    if source is not None:
        # DuckDB copies a table before the macros that its defaults call, so it has to find those in the image.
        run(
            connection, f"SET search_path = {literal(quoted(catalog, 'main') + ',' + quoted(source, 'main'))}"
        )
        _copy(connection, source, catalog)


def rewrite_temp(connection: Any, have: Outline, want: Outline, source: str | None) -> None:
    """Make the `temp` catalog match the outline `want`, with the rows of the attached image `source`.

    An item that `cannot_be_made` is kept if it is unchanged, and is otherwise missing afterwards.
    """
    kept = {key for key in cannot_be_made(want) if have.get(key) == want[key]}
    _drop(connection, TEMP, [key for key in have if key not in kept])
    for key in sorted(want.keys() - cannot_be_made(want), key=lambda key: -_DROP_ORDER.index(key[0])):
        run(connection, re.sub(r"^CREATE (?=TABLE|SEQUENCE|VIEW)", "CREATE TEMP ", want[key].definition))
        if key[0] == "table" and source is not None:
            _fill(connection, (source, "main", key[2]), (TEMP, *key[1:]), one_by_one=False)


def cannot_be_made(temporary: Outline) -> set[Key]:
    """Return the temporary items for which DuckDB gives no usable definition: macros, types and registered objects."""
    return {key for key, item in temporary.items() if item.definition.startswith("--")}
