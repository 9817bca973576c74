"""`read_autogram`, which makes an autogram from source text, a Python file or a spreadsheet."""

from __future__ import annotations

import ast
import os
import re
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langcode._support.sheets import Row, read_sheet, read_text
from langcode.autograms._autogram import Autogram
from langcode.autograms._compiler.statements import compile_module, parse
from langcode.autograms._config import AutogramConfig
from langcode.autograms._program.node_code import called_name, unindented
from langcode.autograms._program.nodes import FIELDS, LETTERS, Node, make_node, suggest
from langcode.errors import AutogramError, DataError, UsageTypeError
from langcode.models import ModelLike

if TYPE_CHECKING:
    from langcode.autograms._conversation import Kernels

_SHEETS = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_FILE_NAME = re.compile(r"[^\n=]*\.(py|csv|tsv|xlsx?|ods|numbers|txt)", re.IGNORECASE)

# These lists hold sentences, which may contain commas. So each item has its own column, such as
# `transition_choice_a` and `transition_choice_b`.
_LETTERED = {
    "transition_choice": "transition_choices",
    "user_instruction_transition": "user_instruction_transitions",
}
_COLUMNS = {
    *(FIELDS.keys() - _LETTERED.values()),
    *(f"{stem}_{letter}" for stem in _LETTERED for letter in LETTERS),
}


def read_autogram(
    source_or_path: str | os.PathLike[str],
    model: ModelLike | None = None,
    autogram_config: AutogramConfig | None = None,
    jupyter: Kernels | None = None,
) -> Autogram:
    """Compile Python source, a `.py` file or a `.csv` sheet.

    A file that builds its own graph, with `autogram = Autogram(...)` and `add_node`, is run instead.

    Args:
        source_or_path: The program's text, or the path of its file.
        model: As for `Autogram`.
        autogram_config: As for `Autogram`.
        jupyter: As for `Autogram`.

    Returns:
        The autogram, with its graph checked.

    Raises:
        AutogramError: The program has a mistake. The message gives its line.
        DataError: The file cannot be read.
    """
    if not isinstance(source_or_path, str | os.PathLike):
        raise UsageTypeError(f"Give an autogram's source or its path, not {type(source_or_path).__name__}.")
    is_source = isinstance(source_or_path, str) and not (
        _FILE_NAME.fullmatch(source_or_path) or os.path.isfile(source_or_path)
    )
    path = None if is_source else Path(source_or_path)
    if path and path.suffix.lower() in _WORKBOOKS:
        raise DataError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    origin = f"{path}, " if path else ""
    try:
        if path and path.suffix.lower() in _SHEETS:
            nodes = _read_sheet_nodes(path)
        else:
            tree = parse(read_text(path) if path else unindented(str(source_or_path).removeprefix("\ufeff")))
            if path and any(map(_builds_autogram, tree.body)):
                built = runpy.run_path(str(path))["autogram"]
                nodes, autogram_config = list(built.nodes.values()), autogram_config or built.config
                model, jupyter = model or built._model_like, jupyter or built._jupyter
            else:
                nodes = compile_module(tree)
        autogram = Autogram(autogram_config, model=model, jupyter=jupyter)
        autogram._program.origin = origin
        for node in nodes:
            autogram._program.add(node)
        autogram.update()
    except AutogramError as error:
        raise AutogramError(f"{origin}{error}") from None
    return autogram


def _builds_autogram(statement: ast.stmt) -> bool:
    """Whether the statement is `autogram = Autogram(...)` or `autogram = read_autogram(...)`."""
    match statement:
        case ast.Assign(targets=[ast.Name(id="autogram")]) | ast.AnnAssign(target=ast.Name(id="autogram")):
            return statement.value is not None and called_name(statement.value) in (
                "Autogram",
                "read_autogram",
            )
    return False


def _read_sheet_nodes(path: Path) -> list[Node]:
    """Return a node for each row of a sheet. The header names the fields of `Node`."""
    return [_row_to_node(row) for row in read_sheet(path, "name", _COLUMNS)]


def _row_to_node(row: Row) -> Node:
    for column in row.cells:
        if column not in _COLUMNS:
            raise AutogramError(
                f"the header above line {row.line} has the column {column!r}, which is no field of a node."
                + (suggest(column, _COLUMNS) or " Remarks can go in a column named Notes.")
            )
    fields: dict[str, Any] = {column: cell.strip() for column, cell in row.cells.items() if cell}
    for stem, field in _LETTERED.items():
        items = [fields.pop(f"{stem}_{letter}", "") for letter in LETTERS]
        while items and not items[-1]:
            items.pop()
        if field == "transition_choices" and "" in items:
            raise AutogramError(f"line {row.line}: choice {LETTERS[items.index('')].upper()} is blank.")
        fields[field] = items
    if "action" in fields:
        fields["action"] = re.sub(r"\s+", "_", fields["action"].lower())
    # Many locales write 0.5 as 0,5.
    if re.fullmatch(r"\d+,\d+", fields.get("probability_interjection", "")):
        fields["probability_interjection"] = fields["probability_interjection"].replace(",", ".")
    # A spreadsheet program turns Python's True and False into TRUE and FALSE.
    if fields.get("boolean_condition") in ("TRUE", "FALSE"):
        fields["boolean_condition"] = fields["boolean_condition"].title()
    return make_node(fields, row.line)
