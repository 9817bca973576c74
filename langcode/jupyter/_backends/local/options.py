"""Checks the arguments of `Jupyter.local`, and turns them into the settings that kernels are started with."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from langcode._support.kernel_environment import (
    check_environ,
    conda_prefix,
    find_python,
    kernel_environment,
)
from langcode.errors import KernelError, UsageError
from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._backends.local.conda import Conda
from langcode.jupyter._backends.local.process import Processes
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox

if TYPE_CHECKING:
    from jupyter_client.kernelspec import KernelSpec

IPYKERNEL_ARGUMENTS = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
"""The arguments in ipykernel's own kernelspec."""

_SANDBOX_ENVIRONMENT = {"HOME": "/tmp", "TMPDIR": "/tmp", "XDG_CACHE_HOME": "/tmp/.cache"}


@dataclass(frozen=True)
class LocalOptions:
    """How a session's kernels are to be started.

    Attributes:
        python: The interpreter's absolute path.
        environment: The kernel's whole environment. `activated` adds what a conda environment's files set.
        preload: Modules to import before the first cell.
        spec: The kernelspec whose command to run. None means plain ipykernel on `python`, which langcode can
            start in a faster way.
        kernelspec: The kernel's name and language, for a notebook's metadata.
        cwd: The working folder, or None for a private temporary one.
        limits: Bounds on output and resources.
        sandbox: What the kernel may reach, or None if it is not confined.
        conda: The conda environment to activate, or None.
    """

    python: str
    environment: dict[str, str]
    preload: tuple[str, ...]
    spec: KernelSpec | None
    kernelspec: Mapping[str, str]
    cwd: str | None
    limits: Limits
    sandbox: Sandbox | None
    conda: Conda | None

    async def activated(self, processes: Processes) -> LocalOptions:
        """Return these options with their conda environment activated. Its scripts run unconfined, in `processes`."""
        assert self.sandbox is None
        if (conda := self.conda) is None:
            return self
        activated = await conda.activate_once(lambda: conda.activate(processes), confined=False)
        return replace(self, environment=conda.variables(activated))

    @property
    def cache_folders(self) -> list[str]:
        """The cache folders that the kernel's environment variables name."""
        names = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "IPYTHONDIR", "PYTHONPYCACHEPREFIX")
        return [os.path.realpath(self.environment[name]) for name in names if self.environment.get(name)]

    def preloaded_from(self, folder: str) -> list[str]:
        """Return the names in `preload` that are modules or packages in `folder`."""
        paths = {name: os.path.join(folder, name.partition(".")[0]) for name in self.preload}
        return [name for name, path in paths.items() if os.path.isdir(path) or os.path.isfile(f"{path}.py")]


def resolve_options(
    *,
    env: str | os.PathLike[str] | None,
    cwd: str | os.PathLike[str] | None,
    private_cwd: bool,
    environ: Mapping[str, str] | None,
    inherit_environ: bool,
    kernel_name: str | None,
    preload: Sequence[str],
    limits: Limits,
    sandbox: Sandbox | None,
) -> LocalOptions:
    """Check the arguments of `Jupyter.local`. With `private_cwd`, the default working folder is a temporary one.

    Raises:
        UsageError: If an argument is not valid.
        KernelError: If the interpreter or the kernelspec is not installed.
    """
    if not isinstance(sandbox, Sandbox | None):
        raise UsageError(f"sandbox must be a Sandbox() or None, not {sandbox!r}.")
    modules = (preload,) if isinstance(preload, str) else tuple(preload)
    for name in modules:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"preload takes the names of modules, not {name!r}.")

    python, spec, kernelspec = find_python(env), None, Backend.kernelspec
    overrides = check_environ(environ or {})
    if kernel_name is not None:
        spec = _find_spec(kernel_name, python)
        kernelspec = {"name": kernel_name, "display_name": spec.display_name, "language": spec.language}
        overrides = {key: os.path.expandvars(value) for key, value in (spec.env or {}).items()} | overrides
        program, *arguments = spec.argv
        if program in ("python", "python3", f"python3.{sys.version_info.minor}"):
            spec.argv = [python, *arguments]
        elif os.path.basename(program).startswith("python") and env is None:
            python = find_python(program)
        if modules and spec.language != "python":
            raise UsageError(f"preload is for Python kernels, and {kernel_name!r} runs {spec.language}.")
        if [word for word in arguments if not word.startswith("-X")] == IPYKERNEL_ARGUMENTS:
            spec = None  # The kernelspec is plain ipykernel.
    inherited = kernel_environment(python, _SANDBOX_ENVIRONMENT if sandbox else {}, inherit=inherit_environ)
    # The host's own environment is activated only if it is named, since its settings often hold the host's API keys.
    prefix = conda_prefix(python) if env is not None or python != sys.executable else None
    conda = Conda(prefix, python, inherited, overrides) if prefix else None

    is_private = cwd is None and (private_cwd or sandbox is not None)
    folder = None if is_private else os.path.abspath(os.path.expanduser(cwd or os.curdir))
    if folder is not None and not os.path.isdir(folder):
        raise UsageError(f"cwd is {folder!r}, which is not a folder.")
    return LocalOptions(
        python, inherited | overrides, modules, spec, kernelspec, folder, limits, sandbox, conda
    )


def _find_spec(name: str, python: str) -> KernelSpec:
    """Find a kernelspec in the environment of `python`, or else in Jupyter's usual folders."""
    # jupyter_client is slow to import, and most sessions name no kernelspec.
    from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

    specs = KernelSpecManager()
    specs.kernel_dirs.insert(0, os.path.join(os.path.dirname(python), "../share/jupyter/kernels"))
    try:
        return specs.get_kernel_spec(str(name))
    except NoSuchKernel:
        known = ", ".join(sorted(specs.find_kernel_specs()))
        raise KernelError(f"There is no kernel named {name!r}. Installed: {known}.") from None
