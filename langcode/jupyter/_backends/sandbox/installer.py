"""Getting wheels for a sandbox, which itself may have no network. `_kernel/confinement/fetch.py` is the other side.

pip downloads and builds them in a second, short-lived sandbox. That one can reach the package index and public
addresses, and sees none of the session's files or variables. So no build script has both data and a way out.
"""

from __future__ import annotations

import asyncio
import configparser
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from langcode.errors import UsageError
from langcode.jupyter._backends.forked.host import host_templates
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.supervisor import LAUNCHER
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.sandbox.bubblewrap import is_within
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts, parse_rule
from langcode.jupyter._backends.sandbox.running import RunningSandbox
from langcode.jupyter._sandbox import Sandbox

_LOCATIONS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT", "SSL_CERT_FILE")
_SETTINGS = ("index-url", "extra-index-url", "find-links", "no-index", "cert", "trusted-host")
_CONFIGURATIONS = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


class Fetched(NamedTuple):
    """The folder of wheels, the paths that the kernel must install by itself, and pip's exit status."""

    folder: str
    left: list[str]
    status: int | None


async def fetch(
    target: RunningSandbox,
    options: LocalOptions,
    names: Sequence[str],
    paths: Sequence[str],
    on_output: Callable[[str], None],
    open_now: set[RunningSandbox],
) -> Fetched:
    """Put wheels where `target` can read them.

    Args:
        target: The session's sandbox.
        options: The session's.
        names: Requirements to look up in the index.
        paths: Wheels or projects on the host.
        on_output: Is called with what pip prints.
        open_now: Holds the second sandbox while it runs.
    """
    # A cell may have written these, or aimed a link anywhere, so they get no more than the cell has.
    left = [path for path in paths if _is_writable(path, target)]
    paths = [path for path in paths if path not in left]
    folder = tempfile.mkdtemp(dir=target.wheels)
    if not names and not paths:
        return Fetched(folder, left, 0)
    settings, allowed = _pip_settings(options.environment), AllowedHosts(all_public=True)
    places = [urlsplit(word) for name in _LOCATIONS for word in settings.get(name, "").split()]
    _trust(allowed, [place.netloc.rpartition("@")[2] for place in places if place.scheme.startswith("http")])
    local = [unquote(p.path) if p.scheme else p.geturl() for p in places if p.scheme in ("", "file")]
    local = [
        path
        for path in local
        if os.path.isabs(path) and os.path.exists(path) and not _is_writable(path, target)
    ]
    environment = {"HOME": "/tmp", "PATH": os.defpath, "PYTHONUNBUFFERED": "1", "LANG": "C.UTF-8", **settings}
    limits = dataclasses.replace(options.limits, disk_bytes=None)
    sandbox = Sandbox(read=[*paths, *local], seccomp=options.sandbox is None or options.sandbox.seccomp)
    installer = RunningSandbox(
        await host_templates(), sandbox, limits, target.interpreter, folder, environment, allowed
    )
    open_now.add(installer)
    try:
        await installer.start(None)
        with contextlib.closing(HostLink()) as link:
            process = installer.supervisor.new_process()
            argv = [target.interpreter.executable, LAUNCHER, "confinement.fetch", *paths, *names]
            await process.spawn(argv, installer.environment, folder, link, on_output)
            # Only the first message counts, which is sent before any package's code has run.
            _trust(allowed, (await asyncio.shield(link.first) or {}).get("hosts", []))
            link.send({})
            return Fetched(folder, left, (await asyncio.shield(process.ended)).code)
    finally:
        open_now.discard(installer)
        await installer.close()


def _is_writable(path: str, sandbox: RunningSandbox) -> bool:
    """Whether the path, or any folder on the way to it, is one that the sandbox's cells can write."""
    folders = [os.path.realpath(folder) for folder in (sandbox.cwd, *sandbox.writable)]
    return any(is_within(os.path.realpath(step), folders) for step in (Path(path), *Path(path).parents))


def _trust(allowed: AllowedHosts, hosts: Sequence[str]) -> None:
    for host in hosts:
        with contextlib.suppress(UsageError):  # pip will say what is wrong with it.
            allowed.trusted.append(parse_rule(host))


def _pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Where the host's pip would look, as variables. The session's own `PIP_` variables come first."""
    chosen = environment.get("PIP_CONFIG_FILE")
    files = (
        [] if chosen == os.devnull else [*map(os.path.expanduser, _CONFIGURATIONS), *filter(None, [chosen])]
    )
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        parser.read(files, "utf-8")
    settings = {
        f"PIP_{name.upper().replace('-', '_')}": value
        for section in ("global", "install")
        for name in _SETTINGS
        if (value := parser.get(section, name, fallback=None))
    }
    is_passed = ("PIP_", "SSL_CERT_FILE", "LD_LIBRARY_PATH")
    return settings | {name: value for name, value in environment.items() if name.startswith(is_passed)}
