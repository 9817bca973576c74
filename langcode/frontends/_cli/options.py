"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode.errors import UsageError

if TYPE_CHECKING:
    from langcode.jupyter import Jupyter

_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours"}


def parse_duration(text: str | timedelta) -> timedelta:
    if isinstance(text, timedelta):
        return text
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h)", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise typer.BadParameter(f"{text!r} is not a duration above zero with a unit, such as 30s or 500ms.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise typer.BadParameter(f"{text!r} is not a size above zero with a unit, such as 512MB or 2GB.")
    return int(float(match[1]) * (1 << 10 * ("kmgt".index(match[2]) + 1)))


def _kernel_option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Kernel", **settings)


TimeoutOption = Annotated[
    timedelta | None,
    typer.Option(
        "--timeout", parser=parse_duration, metavar="DURATION", help="Limit for each cell, as 30s or 500ms."
    ),
]
EnvOption = Annotated[
    str | None, _kernel_option("--env", help="The kernel's Python executable or virtual environment.")
]
SandboxOption = Annotated[
    bool, _kernel_option("--sandbox", help="Confine the kernel: no network, no files outside its own folder.")
]
UrlOption = Annotated[
    str | None, _kernel_option("--url", help="Use this Jupyter server. Its token is read from JUPYTER_TOKEN.")
]
CwdOption = Annotated[
    Path | None,
    _kernel_option(
        "--cwd", exists=True, file_okay=False, help="The working folder. Default: a temporary one."
    ),
]
StateOption = Annotated[
    Path | None,
    typer.Option(
        "--state",
        dir_okay=False,
        help="Load variables from this file if it exists, and save them there after a success.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON event a line.")]


@dataclasses.dataclass(frozen=True)
class KernelFlags:
    """The flags that choose and confine a kernel. `with_kernel_flags` gives them to a command."""

    env: EnvOption = None
    sandbox: SandboxOption = False
    url: UrlOption = None
    network: Annotated[
        list[str] | None,
        _kernel_option(
            metavar="HOST", help="Let the sandbox reach this host, HOST:PORT, or 'any'. Repeatable."
        ),
    ] = None
    read: Annotated[
        list[Path] | None,
        _kernel_option(exists=True, metavar="PATH", help="Let the sandbox read this path. Repeatable."),
    ] = None
    write: Annotated[
        list[Path] | None,
        _kernel_option(exists=True, metavar="PATH", help="Let the sandbox write this path. Repeatable."),
    ] = None
    memory: Annotated[
        int | None, _kernel_option(parser=parse_size, metavar="SIZE", help="Limit memory, as 512MB or 2GB.")
    ] = None
    total_memory: Annotated[
        int | None,
        _kernel_option(
            parser=parse_size, metavar="SIZE", help="Limit the sandbox's memory, with all its forks."
        ),
    ] = None
    disk: Annotated[
        int | None, _kernel_option(parser=parse_size, metavar="SIZE", help="Limit the sandbox's files.")
    ] = None
    processes: Annotated[int | None, _kernel_option(min=1, help="Limit the sandbox's processes.")] = None
    cpus: Annotated[float | None, _kernel_option(help="Limit the sandbox's processors.")] = None
    no_seccomp: Annotated[
        bool, _kernel_option("--no-seccomp", help="Run the sandbox without its filter of system calls.")
    ] = False
    preload: Annotated[
        list[str] | None,
        _kernel_option(metavar="MODULE", help="Import this once, for all kernels. Repeatable."),
    ] = None
    track_files: Annotated[
        bool | None,
        _kernel_option(
            "--track-files/--no-track-files",
            help="Whether an undo covers files. By default it does, but a failed `run` is not undone.",
            show_default=False,
        ),
    ] = None

    def options(self, cwd: Path | None = None) -> dict[str, Any]:
        """Keywords for `KernelPool`: those of `Jupyter.remote` if there is a URL, and else those of `local`."""
        from langcode.jupyter import Limits, Sandbox

        flags = vars(self) | {"cwd": cwd}
        given = [name.replace("_", "-") for name, value in flags.items() if value]
        options: dict[str, Any] = {} if self.track_files is None else {"track_files": self.track_files}
        if self.url is not None:
            if local := [name for name in given if name not in ("url", "track-files")]:
                raise UsageError(f"--{local[0]} is for local kernels, and cannot go with --url.")
            return options | {"url": self.url, "token": os.environ.get("JUPYTER_TOKEN")}
        confining = [
            name
            for name in given
            if name in ("network", "read", "write", "total-memory", "disk", "processes", "cpus", "no-seccomp")
        ]
        if confining and not self.sandbox:
            raise UsageError(f"--{confining[0]} is for a sandbox. Add --sandbox.")
        hosts: Any = self.network or False
        if hosts and "any" in hosts:
            hosts = True
        sandbox = (
            Sandbox(hosts, self.read or (), self.write or (), seccomp=not self.no_seccomp)
            if self.sandbox
            else None
        )
        bounds = {
            "memory_bytes": self.memory,
            "total_memory_bytes": self.total_memory,
            "disk_bytes": self.disk,
            "processes": self.processes,
            "cpus": self.cpus,
        }
        limits: dict[str, Any] = {name: value for name, value in bounds.items() if value is not None}
        rest = {"limits": limits and Limits(**limits), "preload": self.preload, "cwd": cwd}
        return options | {"env": self.env, "sandbox": sandbox} | {name: it for name, it in rest.items() if it}

    def open(self, **more: Any) -> Jupyter:
        """The session that the flags ask for, with further keywords of `Jupyter.local` or `remote`."""
        from langcode.jupyter import Jupyter

        options = self.options() | more
        return Jupyter.local(**options) if self.url is None else Jupyter.remote(**options)


def with_kernel_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of `KernelFlags` in place of the command's keyword-only parameter `flags`."""
    own = inspect.signature(command, eval_str=True).parameters
    shared = inspect.signature(KernelFlags, eval_str=True).parameters
    fields = {name: each for name, each in shared.items() if name not in own}  # The command's own wins.
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY) for name, each in {**own, **fields}.items() if name != "flags"
    ]

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        flags = KernelFlags(**{name: arguments.pop(name) for name in fields})
        command(**arguments, flags=flags)

    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
