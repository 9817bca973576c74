"""Tells a cell which of the sandbox's limits it has hit. An error such as "No space left on device" does not say."""

from __future__ import annotations

import errno
import os
import socket
from typing import Any

_MAX_CHAINED_ERRORS = 20


def explain(bounds: dict[str, Any], error: BaseException | None) -> str:
    """Return a line to print after a cell, or "" if there is no sign that the cell hit a limit.

    Args:
        bounds: The sandbox's `disk_bytes`, `tmp_bytes`, `processes` and `network`.
        error: The exception that the cell raised, if any. The exceptions that caused it are examined too.
    """
    errors: list[BaseException] = []
    while error is not None and len(errors) < _MAX_CHAINED_ERRORS:
        errors.append(error)
        error = error.__cause__ or error.__context__
    codes = {each.errno for each in errors if isinstance(each, OSError) and isinstance(each.errno, int)}
    if bounds["disk_bytes"] and (errno.ENOSPC in codes or not os.statvfs("/tmp").f_bavail):
        size = f"{bounds['disk_bytes'] / 2**20:,.0f} MiB"
        return f"The sandbox's files are limited to {size} (Limits.disk_bytes). Delete some to make room.\n"
    if bounds["tmp_bytes"] and not os.statvfs("/tmp").f_bavail:
        size = f"{bounds['tmp_bytes'] / 2**20:,.0f} MiB"
        return f"The sandbox's /tmp is limited to {size} (Limits.tmp_bytes). Delete some files there to make room.\n"
    thread_failed = any(
        type(each) is RuntimeError and each.args == ("can't start new thread",) for each in errors
    )
    if bounds["processes"] and (errno.EAGAIN in codes or thread_failed):
        return (
            f"The sandbox is limited to {bounds['processes']:,} processes and threads (Limits.processes).\n"
        )
    network_failed = errno.ENETUNREACH in codes or any(isinstance(each, socket.gaierror) for each in errors)
    if network_failed and bounds["network"] is not True:
        hosts = ", ".join(bounds["network"] or ())
        return f"The sandbox can reach only {hosts}.\n" if hosts else "The sandbox has no network.\n"
    return ""
