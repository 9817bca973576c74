"""Reading and rewriting one catalog of a DuckDB connection: a database that is attached to it, or `temp`."""

from __future__ import annotations

import contextlib
import graphlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from .database import Item, check_size, literal, quoted

TEMP = "temp"
_DEFINITIONS = {
    "trigger": "trigger_name, sql FROM duckdb_triggers()",
    "index": "index_name, concat(sql, ' -- ' || comment) FROM duckdb_indexes()",
    # A view over a Python object has no definition that tells it from the next one.
    "view": """view_name, if(sql = '' OR contains(sql, '__duckdb_source_'), '-- ' || view_oid,
        concat(sql, ' -- ' || comment)) FROM (FROM duckdb_views() WHERE NOT internal)""",
    "table": "table_name, concat(sql, ' -- ' || comment) FROM duckdb_tables()",
    "sequence": "sequence_name, sql FROM duckdb_sequences()",
    "type": """type_name, concat('-- ', logical_type, labels::TEXT)
        FROM (FROM duckdb_types() WHERE NOT internal)""",
    "schema": "schema_name, '--' FROM (FROM duckdb_schemas() WHERE NOT internal AND schema_name != 'main')",
}
"""In the order in which they can be dropped. One that starts with `--` cannot be run to make the thing again."""
_MACROS = """replace(function_type, 'table_macro', 'macro table'), database_name, schema_name, function_name,
    concat('-- ', parameters::TEXT, parameter_types::TEXT, macro_definition)
    FROM duckdb_functions() WHERE NOT internal"""
_DROP_ORDER = ("trigger", "index", "view", "macro table", "table", "macro", "sequence", "type", "schema")
_HASHED_EXACTLY = re.compile(
    r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|BOOLEAN|DATE|TIMESTAMP[\w ]*|DECIMAL\([\d,]*\)"
)

Key = tuple[str, str, str]
"""A kind, a schema and a name."""
Outline = dict[Key, Item]


def run(connection: Any, statement: str) -> list[Any]:
    """The rows of a statement. Unlike `execute`, this leaves the connection's `description` alone."""
    relation = connection.sql(statement)
    return [] if relation is None else list(relation.fetchall())


def outlines(connection: Any, catalogs: list[str]) -> dict[str, Outline]:
    """All that each of the catalogs holds. It reads every row."""
    selects = [f"SELECT {_MACROS}"]
    for kind, source in _DEFINITIONS.items():
        if kind != "trigger" or hasattr(connection, "abort"):  # Both came with DuckDB 2.
            selects.append(f"SELECT '{kind}', database_name, schema_name, {source}")
    found: dict[str, Outline] = {catalog: {} for catalog in catalogs}
    columns = _columns(connection)
    for kind, catalog, schema, name, sql in run(connection, " UNION ALL ".join(selects) + " ORDER BY ALL"):
        if catalog not in found:
            continue
        overload = found[catalog].get((kind, schema, name), Item("")).definition
        item = Item(overload + sql)
        if kind == "table":
            item = Item(
                sql, *_digest(connection, quoted(catalog, schema, name), columns[catalog, schema, name])
            )
        found[catalog][kind, schema, name] = item
    return found


def _columns(connection: Any) -> dict[tuple[str, str, str], list[tuple[str, str]]]:
    """Each table's columns, with their types."""
    query = """SELECT database_name, schema_name, table_name, list([column_name, data_type] ORDER BY column_index)
        FROM duckdb_columns() WHERE NOT internal OR database_name = 'temp' GROUP BY ALL"""
    return {(catalog, schema, table): columns for catalog, schema, table, columns in run(connection, query)}


def _digest(connection: Any, table: str, columns: list[tuple[str, str]]) -> tuple[int, str]:
    """DuckDB gives one hash to values that compare equal, such as 0.0 and -0.0, or "a" and "A" in a collation."""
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
    """Attach a temporary file, empty or with an image's bytes. Gives the catalog's name and the file's path."""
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
    """A catalog as the bytes of a database file. That of `temp` has only the rows: DuckDB copies nothing from it."""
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
    """Each table with those that its foreign keys refer to. It comes after all of them but itself."""
    where = f"WHERE database_name = {literal(catalog)}"
    tables = run(connection, f"SELECT schema_name, table_name FROM duckdb_tables() {where}")
    spelt = {(schema, name.lower()): (schema, name) for schema, name in tables}
    parents: dict[tuple[str, str], set[tuple[str, str]]] = {table: set() for table in spelt.values()}
    keys = f"duckdb_constraints() {where} AND constraint_type = 'FOREIGN KEY'"
    for schema, name, parent in run(
        connection, f"SELECT schema_name, table_name, referenced_table FROM {keys}"
    ):
        parents[schema, name].add(spelt.get((schema, parent.lower()), (schema, name)))
    order = graphlib.TopologicalSorter({table: others - {table} for table, others in parents.items()})
    return {table: parents[table] for table in order.static_order()}


def _copy(connection: Any, source: str, target: str) -> None:
    """DuckDB's own copy of the rows takes no heed of foreign keys."""
    run(connection, f"COPY FROM DATABASE {quoted(source)} TO {quoted(target)} (SCHEMA)")
    for table, parents in _references(connection, source).items():
        _fill(connection, (source, *table), (target, *table), one_by_one=table in parents)


def _fill(connection: Any, source: tuple[str, ...], target: tuple[str, ...], *, one_by_one: bool) -> None:
    """A row can refer to another in its own table only if an earlier statement inserted that."""
    columns = ", ".join(map(quoted, _stored_columns(connection, target)))
    insert = f"INSERT INTO {quoted(*target)} ({columns}) SELECT {columns} FROM {quoted(*source)}"
    if not one_by_one:
        run(connection, insert)
        return
    for (rowid,) in run(connection, f"SELECT rowid FROM {quoted(*source)}"):
        run(connection, f"{insert} WHERE rowid = {rowid:d}")


def _stored_columns(connection: Any, table: tuple[str, ...]) -> list[str]:
    """A generated column's expression is listed as its default by `duckdb_columns`, but not by `DESCRIBE`."""
    where = f"(database_name, schema_name, table_name) = ({', '.join(map(literal, table))})"
    defaults = dict(
        run(connection, f"SELECT column_name, column_default FROM duckdb_columns() WHERE {where}")
    )
    described = run(connection, f"DESCRIBE {quoted(*table)}")
    return [name for name, *_, default, _ in described if default is not None or defaults[name] is None]


def _drop(connection: Any, catalog: str, keys: list[Key]) -> None:
    children_first = list(reversed(_references(connection, catalog)))

    def turn(key: Key) -> tuple[int, int]:
        return _DROP_ORDER.index(key[0]), children_first.index(key[1:]) if key[0] == "table" else 0

    for kind, schema, name in sorted(keys, key=turn):
        if kind != "trigger":  # It goes with its table.
            path = (catalog, name) if kind == "schema" else (catalog, schema, name)
            run(connection, f"DROP {kind} IF EXISTS {quoted(*path)} CASCADE")


def rewrite(connection: Any, catalog: str, have: Outline, source: str | None) -> None:
    """Make a catalog hold what an attached image does, or nothing, in the transaction of a spare cursor."""
    _drop(connection, catalog, list(have))
    if source is not None:
        # DuckDB copies a table before the macros that its defaults call, so it must find those in the image.
        run(
            connection, f"SET search_path = {literal(quoted(catalog, 'main') + ',' + quoted(source, 'main'))}"
        )
        _copy(connection, source, catalog)


def rewrite_temp(connection: Any, have: Outline, want: Outline, source: str | None) -> None:
    """As `rewrite`. What `cannot_be_made` is left if it is the same, and is otherwise missing afterwards."""
    kept = {key for key in cannot_be_made(want) if have.get(key) == want[key]}
    _drop(connection, TEMP, [key for key in have if key not in kept])
    for key in sorted(want.keys() - cannot_be_made(want), key=lambda key: -_DROP_ORDER.index(key[0])):
        run(connection, re.sub(r"^CREATE (?=TABLE|SEQUENCE|VIEW)", "CREATE TEMP ", want[key].definition))
        if key[0] == "table" and source is not None:
            _fill(connection, (source, "main", key[2]), (TEMP, *key[1:]), one_by_one=False)


def cannot_be_made(temporary: Outline) -> set[Key]:
    """The temporary things whose definition DuckDB does not give: macros, types and registered objects."""
    return {key for key, item in temporary.items() if item.definition.startswith("--")}
