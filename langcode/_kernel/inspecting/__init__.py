"""What the agent does inside the kernel. `agent/` is the host's side.

In the order of an attempt:

1. `survey.py` gathers what the model is told before it writes. `data_files.py` describes the files that the
   question names, and `columns.py` the columns of files and DataFrames. `pandas_calls.py` works out the call that
   loads a file, with `layout.py`, `cell_options.py` and `notation.py`. `secrets.py` finds the values to be masked.
   `handles.py` finds database connections, `connections.py` and `catalogs.py` read their tables, and `schemas.py`
   describes those.
2. `imports.py` tries the program's imports.
3. `cell.py` watches the cell in which the program runs, and `asserts.py` makes its asserts keep their values.
4. After an error, `hints.py` says what the kernel really has, such as the closest column name. `sql_hints.py` does
   that for the names in an SQL statement.
5. `answer.py` reads the value that `returns=` asked for.
"""
