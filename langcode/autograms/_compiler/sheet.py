"""A spreadsheet as nodes: one row each, under the names of the fields."""

import re
from pathlib import Path
from typing import Any

from langcode._support.sheets import Row, read_sheet
from langcode.autograms._program.nodes import FIELDS, LETTERS, Node, make_node, suggest
from langcode.errors import AutogramError

# Their items are sentences, which hold commas, so each has a column.
_LETTERED = {
    "transition_choice": "transition_choices",
    "user_instruction_transition": "user_instruction_transitions",
}
_COLUMNS = {
    *(FIELDS.keys() - _LETTERED.values()),
    *(f"{stem}_{letter}" for stem in _LETTERED for letter in LETTERS),
}


def read_nodes(path: Path) -> list[Node]:
    return [_node(row) for row in read_sheet(path, "name", _COLUMNS)]


def _node(row: Row) -> Node:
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
    if re.fullmatch(r"\d+,\d+", fields.get("probability_interjection", "")):
        fields["probability_interjection"] = fields["probability_interjection"].replace(",", ".")
    # A spreadsheet rewrites these words as its own truth values.
    if fields.get("boolean_condition") in ("TRUE", "FALSE"):
        fields["boolean_condition"] = fields["boolean_condition"].title()
    return make_node(fields, row.line)
