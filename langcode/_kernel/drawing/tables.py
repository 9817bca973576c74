"""The first rows of a displayed table, from pandas, Polars or PyArrow."""

from __future__ import annotations

from typing import Any

from .values import plain

MAX_ROWS, MAX_COLUMNS = 50, 100


def describe(value: Any) -> dict[str, Any] | None:
    """The fields of a `Table`, or None for anything else."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    if ("pandas", "Styler") in kinds:
        return describe(value.data)
    if ("pandas", "Series") in kinds or ("polars", "Series") in kinds:
        return describe(value.to_frame())
    if ("pandas", "DataFrame") in kinds:
        head = value.iloc[:MAX_ROWS, :MAX_COLUMNS]
        if head.index.name is not None or list(head.index) != list(range(len(head))):  # Not just row numbers.
            head = head.reset_index(allow_duplicates=True)
        columns = [
            " ".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in head
        ]
        types, rows = head.dtypes, head.itertuples(index=False, name=None)
    elif ("polars", "DataFrame") in kinds:
        head = value[:MAX_ROWS, :MAX_COLUMNS]
        columns, types, rows = head.columns, head.dtypes, head.iter_rows()
    elif ("pyarrow", "Table") in kinds:
        head = value.slice(0, MAX_ROWS).select(range(min(value.num_columns, MAX_COLUMNS)))
        columns, types, rows = (
            head.column_names,
            head.schema.types,
            zip(*(c.to_pylist() for c in head.columns)),
        )
    else:
        return None
    return {
        "columns": [plain(str(name)) for name in columns],
        "types": [plain(str(kind)) for kind in types],
        "rows": [[plain(cell) for cell in row] for row in rows],
        "shape": list(value.shape),
    }
