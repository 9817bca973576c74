"""Giving a client a kernel, with other MCP servers' tools inside it."""

import contextlib
import json
import shlex
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from langcode._support.text import identifiers
from langcode.errors import DataError, ToolError, UsageError
from langcode.jupyter import AsyncJupyter, KernelPool


@dataclass(frozen=True)
class KernelSource:
    """How each client's kernel is made. `servers` holds the keywords for `expose_mcp`, by name."""

    pool: KernelPool
    servers: dict[str, dict[str, Any]]
    timeout: timedelta
    wait: timedelta
    allows_force: bool = False
    """Whether clients are offered `force_preview`."""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncJupyter]:
        async with self.pool.acquire() as jupyter:
            for name, options in self.servers.items():
                try:
                    await jupyter.expose_mcp(name=name, **options)
                except ToolError as error:
                    raise ToolError(f"{name}: {error}") from error
            yield jupyter


def read_servers(flags: Sequence[str], config: Path | None) -> dict[str, dict[str, Any]]:
    """The servers of `--expose NAME=...`, and those of a client's usual JSON configuration."""
    servers: dict[str, dict[str, Any]] = {}
    if config is not None:
        try:
            whole = json.loads(config.read_bytes())
            for name, entry in (whole.get("mcpServers") or whole["servers"]).items():
                if entry.get("disabled"):
                    continue
                if "url" in entry:
                    servers[name] = {"server": entry["url"], "headers": entry.get("headers")}
                else:
                    servers[name] = {
                        "server": [entry["command"], *entry.get("args", ())],
                        "environ": entry.get("env"),
                    }
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f'{config} must be JSON like {{"mcpServers": {{"shop": {{"command": ...}}}}}}. ({error!r})'
            ) from error
    for flag in flags:
        name, _, target = flag.partition("=")
        try:
            command = shlex.split(target)
        except ValueError:
            command = []
        if not command or not name.replace("-", "_").isidentifier():
            raise UsageError("--expose takes NAME=COMMAND or NAME=URL, such as shop='python shop.py'.")
        servers[name] = {"server": target if target.lower().startswith(("http://", "https://")) else command}
    names = identifiers(servers)
    return {names[name]: options for name, options in servers.items()}
