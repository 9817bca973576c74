"""Keeps users' kernels apart: it turns the sandbox on, and refuses the options that would let users share something."""

import itertools
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langcode._kernel.files import places
from langcode.errors import UsageError
from langcode.jupyter import Sandbox

_SHARING = {
    "url": "the kernels of a Jupyter server share its files",
    "cwd": "all users would work in that one folder",
    "inherit_environ": "every user could read the server's secrets. Give the variables that kernels need in environ",
}


def kept_apart(kernel_options: Mapping[str, Any], state_dir: Path | None) -> dict[str, Any]:
    """Return the kernels' options with a sandbox. Raises `UsageError` if one user could reach another's data."""
    for name, reason in _SHARING.items():
        if kernel_options.get(name) not in (None, False):
            raise UsageError(f"authenticate cannot go with {name}, because {reason}.")
    sandbox = kernel_options.get("sandbox") or Sandbox()
    if not isinstance(sandbox, Sandbox):
        raise UsageError(f"sandbox must be a Sandbox, not {sandbox!r}.")
    if sandbox.write:
        raise UsageError(
            "authenticate cannot go with Sandbox(write=...), because all users would share those files. "
            "Use read for data that everyone may see."
        )
    if sandbox.network is True:
        raise UsageError(
            "authenticate cannot go with Sandbox(network=True), because users' cells could then reach each other, "
            "and this server without its proxy. List the hosts that cells need instead."
        )
    # Besides `read`, a sandbox sees the system's libraries and its Python.
    python = [kernel_options["env"]] if kernel_options.get("env") else [sys.prefix, sys.base_prefix]
    seen = [Path(path).expanduser().resolve() for path in (*sandbox.read, "/usr", "/lib", *python)]
    private = {
        "temporary folder": Path(tempfile.gettempdir()).resolve(),
        "folder for undoing files": Path(places.home()),
    }
    if state_dir is not None:
        private["state folder"] = state_dir
    for path, (name, folder) in itertools.product(seen, private.items()):
        if folder.is_relative_to(path) or (folder == state_dir and path.is_relative_to(folder)):
            raise UsageError(
                f"Every user's kernel can read {str(path)!r}, and so could read other users' files in the "
                f"server's {name}, {str(folder)!r}. Keep the two apart."
            )
    return {**kernel_options, "sandbox": sandbox}
