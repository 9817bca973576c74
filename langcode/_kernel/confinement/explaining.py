"""A line for a cell that has met one of the sandbox's bounds, since the system's own errors do not name them."""

from __future__ import annotations

import errno
import os
import socket
from typing import Any


def explain(bounds: dict[str, Any], error: BaseException | None) -> str:
    """Return the line, or "". `bounds` has the sandbox's `disk_bytes`, `processes` and `network`."""
    errors: list[BaseException] = []
    while error is not None and len(errors) < 20:
        errors.append(error)
        error = error.__cause__ or error.__context__
    codes = {each.errno for each in errors if isinstance(each, OSError) and isinstance(each.errno, int)}
    if bounds["disk_bytes"] and (errno.ENOSPC in codes or not os.statvfs("/tmp").f_bavail):
        size = f"{bounds['disk_bytes'] / 2**20:,.0f} MiB"
        return f"The sandbox's files are limited to {size} (Limits.disk_bytes). Delete some to make room.\n"
    no_thread = any(
        type(each) is RuntimeError and each.args == ("can't start new thread",) for each in errors
    )
    if bounds["processes"] and (errno.EAGAIN in codes or no_thread):
        return (
            f"The sandbox is limited to {bounds['processes']:,} processes and threads (Limits.processes).\n"
        )
    is_cut_off = errno.ENETUNREACH in codes or any(isinstance(each, socket.gaierror) for each in errors)
    if is_cut_off and bounds["network"] is not True:
        hosts = ", ".join(bounds["network"] or ())
        return f"The sandbox can reach only {hosts}.\n" if hosts else "The sandbox has no network.\n"
    return ""
