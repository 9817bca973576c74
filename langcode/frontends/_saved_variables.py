"""Keeping a saved state whose variables did not all load, so that the next save does not lose them."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

from langcode._support.files import replacing
from langcode.jupyter._checkpoints.copied import left_out_of


def only_in_file(path: Path, missing: Iterable[str]) -> list[str]:
    """Of the names that `load` gave as missing, those that the file does hold. It never had the others."""
    names = list(missing)
    if not names:
        return []
    left_out = left_out_of(path)
    return [name for name in names if name not in left_out]


def keep_copy(path: Path) -> Path:
    """Copy `work.state` to `work.kept-1.state`, or the next such name that is free, and return that path."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    with path.open("rb") as source, replacing(kept) as target:
        shutil.copymode(path, target.name)
        shutil.copyfileobj(source, target)
    return kept
