"""Try a solution's imports, binding none of them."""

from __future__ import annotations

import importlib
import sys
import traceback
from typing import Any


def main(user_ns: dict[str, Any], imports: str) -> str | None:
    """The error, if there is one."""
    importlib.invalidate_caches()  # A package may have been installed a moment ago.
    try:
        exec(compile(imports, "<imports>", "exec", dont_inherit=True), {"__name__": "__main__"})
    except (Exception, SystemExit) as error:
        sys.last_value = error
        frames = traceback.extract_tb(error.__traceback__)
        lines = [imports.split("\n")[(f.lineno or 1) - 1] + "\n" for f in frames if f.filename == "<imports>"]
        return "".join([*lines, *traceback.format_exception_only(type(error), error)]).strip()
    return None
