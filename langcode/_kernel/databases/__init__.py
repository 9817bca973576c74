"""SQLite and DuckDB databases that a kernel holds: finding them, dumping them, and putting them back.

A *handle* is a connection or a cursor of either library, or a SQLAlchemy Engine, Connection or Session.

`finding.py`
    `held_by(value)` gives the `Database`s that a value holds at any depth. `in_namespace(namespace)` gives them
    by variable, with that of `duckdb.sql` under the name "duckdb". Both walk through all of a value, so pass only
    the variables that may have changed. `default_database()` gives that of `duckdb.sql`, or None if it is unused.
    Connections to one file, or to one DuckDB instance, that are found in one call are one `Database`.

`database.py`
    `Database` has `kind`, `path`, `paths()`, `is_open()`, `version()`, `dump()`, `put_back(dump, shared=False)`,
    `contents()`, `is_large()` and `close()`. Keep the object with its dump: it keeps the connections alive. Before
    `put_back`, close the connections that only the undone cells had, since they may hold locks.

`reconnecting.py`
    For a new kernel. If `is_handle(type(value))`, then `reduce(value)` is a pickle reducer. It gives
    `(reconnect, (description,))`, where the description holds the settings and all content that is in no file.
    `reconnect` and its description are a stored format. For `duckdb.sql`, which no variable holds, reduce
    `duckdb.default_connection()`. `losses(value)` names what a new connection would lack. A file is opened as it
    is: to take it back too, give an earlier dump to the new connection's `put_back`.

`servers.py`
    `named(namespace, code)` gives the variables through which code could use a connection that no undo covers.

Whatever cannot be done raises `Refusal` with the reason, except that `put_back` returns its reason. Dumps pass
through files in the temporary folder. No database file is ever opened but by its own library, since closing any
descriptor of a file drops the process's locks on it.
"""
