"""Gets wheels for a session's sandbox, which may have no network itself.

pip downloads and builds them in a second, short-lived sandbox (`_kernel/confinement/fetch.py` runs there). That
sandbox can reach the package index and public addresses, but sees none of the session's files or variables. So a
package's build script never has both the user's data and a network to send it over.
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
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from langcode._support.kernel_calls import kernel_side
from langcode.errors import UsageError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.templates import host_templates
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process import launch_arguments
from langcode.jupyter._backends.sandbox.bubblewrap import is_within_any
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts, parse_rule
from langcode.jupyter._backends.sandbox.running import RunningSandbox
from langcode.jupyter._sandbox import Sandbox

if TYPE_CHECKING:
    import langcode._kernel.confinement.fetch  # noqa: F401

_LOCATION_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT", "SSL_CERT_FILE")
"""The variables that name hosts or files which pip must be able to reach."""
_CONFIG_KEYS = ("index-url", "extra-index-url", "find-links", "no-index", "cert", "trusted-host")
_CONFIG_FILES = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


class Fetched(NamedTuple):
    """The outcome of `fetch`.

    Attributes:
        folder: The folder that holds the wheels.
        left: The paths that were not built, and that the kernel must install by itself.
        status: pip's exit code.
    """

    folder: str
    left: list[str]
    status: int | None


async def fetch(
    target: RunningSandbox,
    options: LocalOptions,
    names: Sequence[str],
    paths: Sequence[str],
    on_output: Callable[[str], None],
    installers: set[RunningSandbox],
) -> Fetched:
    """Download or build wheels, into a folder that `target` can read.

    Args:
        target: The session's sandbox.
        options: The session's options.
        names: Requirements to look up in the index.
        paths: The paths of wheels or projects on the host.
        on_output: Called with what pip prints.
        installers: The second sandbox is in this set while it runs, so that the session can close it.
    """
    # A cell may have edited these paths, or made them links to any of the host's files. So they must not be built
    # with a network, or be mounted anywhere.
    left = [path for path in paths if _is_writable(path, target)]
    paths = [path for path in paths if path not in left]
    folder = tempfile.mkdtemp(dir=target.wheels)
    if not names and not paths:
        return Fetched(folder, left, 0)
    settings, allowed = _pip_settings(options.environment), AllowedHosts(all_public=True)
    locations = [urlsplit(word) for name in _LOCATION_VARIABLES for word in settings.get(name, "").split()]
    _trust(allowed, [url.netloc.rpartition("@")[2] for url in locations if url.scheme.startswith("http")])
    local = [
        unquote(url.path) if url.scheme else url.geturl() for url in locations if url.scheme in ("", "file")
    ]
    local = [
        path
        for path in local
        if os.path.isabs(path) and os.path.exists(path) and not _is_writable(path, target)
    ]
    environment = {"HOME": "/tmp", "PATH": os.defpath, "PYTHONUNBUFFERED": "1", "LANG": "C.UTF-8", **settings}
    limits = dataclasses.replace(options.limits, disk_bytes=None, tmp_bytes=None)
    sandbox = Sandbox(read=[*paths, *local], seccomp=options.sandbox is None or options.sandbox.seccomp)
    installer = RunningSandbox(
        await host_templates(), sandbox, limits, target.installation, folder, environment, allowed
    )
    installers.add(installer)
    try:
        await installer.start(None)
        with contextlib.closing(HostLink()) as link:
            process = installer.supervisor.new_process()
            arguments = launch_arguments(kernel_side.confinement.fetch.main, *paths, *names)
            argv = [target.installation.executable, *arguments]
            await process.spawn(argv, installer.environment, folder, link, on_output)
            # Only the first message is trusted, because it is sent before any package's code has run.
            _trust(allowed, (await asyncio.shield(link.first) or {}).get("hosts", []))
            link.send({})
            return Fetched(folder, left, (await asyncio.shield(process.ended)).code)
    finally:
        installers.discard(installer)
        await installer.close()


def _is_writable(path: str, sandbox: RunningSandbox) -> bool:
    """Whether the path, or any folder on the way to it, is one that the sandbox's cells can write."""
    folders = [os.path.realpath(folder) for folder in (sandbox.cwd, *sandbox.writable)]
    return any(is_within_any(os.path.realpath(step), folders) for step in (Path(path), *Path(path).parents))


def _trust(allowed: AllowedHosts, hosts: Sequence[str]) -> None:
    """Allow connections to these hosts, even if they resolve to private addresses."""
    for host in hosts:
        with contextlib.suppress(UsageError):  # pip will report a malformed host itself.
            allowed.trusted.append(parse_rule(host))


def _pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return variables that make pip use the same indexes and certificates as pip on the host.

    They come from the host's configuration files. The session's own `PIP_` variables override those.
    """
    chosen_file = environment.get("PIP_CONFIG_FILE")
    files = [os.path.expanduser(path) for path in _CONFIG_FILES]
    if chosen_file == os.devnull:  # To pip, this means that no configuration file is read.
        files = []
    elif chosen_file:
        files.append(chosen_file)
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        parser.read(files, "utf-8")
    settings = {
        f"PIP_{name.upper().replace('-', '_')}": value
        for section in ("global", "install")
        for name in _CONFIG_KEYS
        if (value := parser.get(section, name, fallback=None))
    }
    passed_on = ("PIP_", "SSL_CERT_FILE", "LD_LIBRARY_PATH")
    return settings | {name: value for name, value in environment.items() if name.startswith(passed_on)}
