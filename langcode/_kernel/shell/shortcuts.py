"""Skips those of IPython's passes over a cell that, by the cell's characters alone, would find nothing.

IPython splits every cell into tokens twice and compiles it twice. For a long cell that takes milliseconds. After a
fork it also makes Linux copy each page of memory that the tokenizer uses.
"""

from __future__ import annotations

import re
from typing import Any

_MAY_BE_SPECIAL = re.compile(r"\?|^[^\S\n]*[%!,;/]|=[^\S\n]*[%!\\]", re.MULTILINE)
"""Every `name?`, `%magic`, `!command` and `name = !command` has a match. A backslash may lead to one of the last."""


def install(shell: Any) -> None:
    manager, hook = shell.input_transformer_manager, shell.displayhook
    own_transformers = list(manager.token_transformers)
    transform, should_run_async, is_quiet = manager.do_token_transforms, shell.should_run_async, hook.quiet

    def transform_if_special(lines: list[str]) -> Any:
        is_plain = manager.token_transformers == own_transformers and not _MAY_BE_SPECIAL.search(
            "\n".join(lines)
        )
        return lines if is_plain else transform(lines)

    def may_await(raw_cell: str, **options: Any) -> Any:
        cell = options.get("transformed_cell")
        return (cell is None or "await" in cell or "async" in cell) and should_run_async(raw_cell, **options)

    def ends_in_semicolon() -> Any:
        return any(";" in cell for cell in shell.history_manager.input_hist_parsed[-1:]) and is_quiet()

    manager.do_token_transforms = transform_if_special
    shell.should_run_async = may_await
    hook.quiet = ends_in_semicolon
