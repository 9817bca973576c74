"""Finds, dumps and restores the SQLite and DuckDB databases that a kernel has open.

Restoring a variable that holds a connection does not undo an `UPDATE`, and replacing a database's file under an
open connection would corrupt it. So a copy of the variables (`copying/connections.py`) restores a database's
content with SQL, through the kernel's own connections.

A *handle* is a connection or a cursor of either library, or a SQLAlchemy engine, connection or session.
`alchemy.py` finds the real connections inside SQLAlchemy's handles.

Taking a checkpoint:

1. `finding.py` sorts the handles into `Database` objects (`database.py`). Handles to the same file, or to the
   same DuckDB instance, make one `Database`. The checkpoint keeps that object, which keeps the connections alive.
2. `Database.version` tells whether the content has changed since the last checkpoint.
3. If it has, `Database.dump` returns the content as bytes. `sqlite.py` and `duckdb.py` deal with connections and
   transactions, and `sqlite_rows.py` and `duckdb_rows.py` with the tables of one schema or catalog.
4. `reconnecting.describe` records how to make each handle again, with any content that is in no file.

Restoring in the same kernel:

1. The caller closes the connections that only the undone cells had, since they may hold locks.
2. `Database.version` tells which databases have changed.
3. `Database.put_back` rolls back newer transactions, and rewrites what differs from the dump.

In a new kernel, `reconnecting.reconnect` makes each handle from its description. It opens a file as it is, and
fills in only what was in memory or temporary. `reconnecting.losses` names what the new handle lacks.

Nothing can undo a write to a database server. `servers.py` finds the cells that could make one, so that a preview
can refuse them.

What cannot be done raises `Refusal` with the reason, except that `put_back` returns its reason. Dumps pass
through files in the temporary folder. Never open a database's file except through its library: on POSIX, closing
any descriptor of a file drops all the process's locks on it.
"""
