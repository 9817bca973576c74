"""An autogram from source text, a Python file or a sheet."""

from __future__ import annotations

import ast
import os
import re
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

from langcode._support.sheets import read_text
from langcode.autograms._autogram import Autogram
from langcode.autograms._compiler.sheet import read_nodes
from langcode.autograms._compiler.statements import compile_module, parse
from langcode.autograms._config import AutogramConfig
from langcode.autograms._program.syntax import called_name, unindented
from langcode.errors import AutogramError, DataError, UsageTypeError
from langcode.models import ModelLike

if TYPE_CHECKING:
    from langcode.autograms._conversation import Kernels

_SHEETS = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_FILE_NAME = re.compile(r"[^\n=]*\.(py|csv|tsv|xlsx?|ods|numbers|txt)", re.IGNORECASE)


def read_autogram(
    source_or_path: str | os.PathLike[str],
    model: ModelLike | None = None,
    autogram_config: AutogramConfig | None = None,
    jupyter: Kernels | None = None,
) -> Autogram:
    """Compile Python source, a `.py` file or a `.csv` sheet.

    A file that builds its graph itself, with `autogram = Autogram(...)` and `add_node`, is run to get it.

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
            nodes = read_nodes(path)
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
    match statement:
        case ast.Assign(targets=[ast.Name(id="autogram")]) | ast.AnnAssign(target=ast.Name(id="autogram")):
            return statement.value is not None and called_name(statement.value) in (
                "Autogram",
                "read_autogram",
            )
    return False
