"""The options that several commands share, and the parsers for durations and sizes."""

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
    from langcode.jupyter import Jupyter, Limits, Sandbox

_TIME_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_SIZE_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_NEED_SANDBOX = ("network", "read", "write", "total-memory", "disk", "processes", "cpus", "no-seccomp")


def parse_duration(text: str | timedelta) -> timedelta:
    """Read a duration such as "30s". typer also passes an option's default, which is a `timedelta` already."""
    if isinstance(text, timedelta):
        return text
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?(ms|s|m|h|d)", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise typer.BadParameter(
            f"{text!r} is not a duration. Give a number above zero and ms, s, m, h or d, such as 30s or 500ms."
        )
    return timedelta(**{_TIME_UNITS[match[2]]: float(match[1])})


def parse_size(text: str) -> int:
    """Read a size such as "512MB", and return it in bytes. The units are powers of 1,024."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise typer.BadParameter(
            f"{text!r} is not a size. Give a number above zero and KB, MB, GB or TB, such as 512MB or 2GB."
        )
    return int(float(match[1]) * _SIZE_UNITS[match[2]])


def duration_option(help: str, **settings: Any) -> Any:
    """A `typer.Option` whose value is a duration such as "30s"."""
    return typer.Option(parser=parse_duration, metavar="DURATION", help=help, **settings)


def timeout_option(default: str) -> Any:
    """The `--timeout` option. `default` is the text that `--help` shows as its default."""
    return duration_option(
        "Stop a cell that runs for longer than this, such as 30s or 500ms.", show_default=default
    )


def _kernel_option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Kernel", **settings)


def _sandbox_option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Sandbox", **settings)


MODEL_HELP = (
    "The model to use: a name on OpenAI or a compatible server, anthropic:NAME or google:NAME. "
    "Default: the environment variable LANGCODE_MODEL."
)
ModelOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=MODEL_HELP),
]
MaxTokensOption = Annotated[
    int | None, typer.Option(min=1, help="The most tokens that the model may write in one reply.")
]
CwdOption = Annotated[
    Path | None,
    _kernel_option(
        "--cwd",
        exists=True,
        file_okay=False,
        help="The folder that all kernels work in. Default: each gets an empty folder of its own.",
    ),
]
StateOption = Annotated[
    Path | None,
    typer.Option(
        "--state",
        dir_okay=False,
        help="Keep variables between commands: load them from this file if it exists, and save them to it "
        "if the command succeeds.",
    ),
]
NotebookOption = Annotated[
    str | None,
    _kernel_option(
        "--notebook",
        metavar="PATH",
        help="With --url: work in the kernel of this open notebook. Give its path from the server's root folder.",
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print each event, such as a piece of output, as a line of JSON.")
]


@dataclasses.dataclass(frozen=True)
class KernelFlags:
    """The flags that say where a kernel runs and what it may do. `with_kernel_flags` adds them to a command."""

    env: Annotated[
        str | None,
        _kernel_option(
            "--env",
            metavar="PATH",
            help="Run the code with this Python executable or virtual environment. Default: langcode's own.",
        ),
    ] = None
    sandbox: Annotated[
        bool,
        _sandbox_option(
            "--sandbox",
            help="Run the code in a sandbox, with no network and no access to your files outside its working "
            "folder. Needs Linux and bubblewrap.",
        ),
    ] = False
    url: Annotated[
        str | None,
        _kernel_option(
            "--url",
            metavar="URL",
            help="Run the code on this Jupyter server. Put the server's token in the environment variable "
            "JUPYTER_TOKEN.",
        ),
    ] = None
    network: Annotated[
        list[str] | None,
        _sandbox_option(
            metavar="HOST",
            help="Let the code connect to this HOST, HOST:PORT or *.DOMAIN, or to 'any' host. Repeatable.",
        ),
    ] = None
    read: Annotated[
        list[Path] | None,
        _sandbox_option(
            exists=True, metavar="PATH", help="Let the code read this file or folder. Repeatable."
        ),
    ] = None
    write: Annotated[
        list[Path] | None,
        _sandbox_option(
            exists=True, metavar="PATH", help="Let the code read and write this file or folder. Repeatable."
        ),
    ] = None
    memory: Annotated[
        int | None,
        _kernel_option(
            parser=parse_size,
            metavar="SIZE",
            help="Kill a kernel that uses more memory than this, such as 512MB or 2GB.",
        ),
    ] = None
    total_memory: Annotated[
        int | None,
        _sandbox_option(
            parser=parse_size,
            metavar="SIZE",
            help="The most memory that all of the sandbox's processes may use together, checkpoints included.",
        ),
    ] = None
    disk: Annotated[
        int | None,
        _sandbox_option(
            parser=parse_size,
            metavar="SIZE",
            help="The most space that the sandbox's files may take, such as 1GB.",
        ),
    ] = None
    processes: Annotated[
        int | None,
        _sandbox_option(min=1, metavar="N", help="The most processes and threads that may run at once."),
    ] = None
    cpus: Annotated[
        float | None, _sandbox_option(metavar="N", help="How many processor cores the sandbox may use.")
    ] = None
    no_seccomp: Annotated[
        bool, _sandbox_option("--no-seccomp", help="Allow the system calls that the sandbox usually blocks.")
    ] = False
    preload: Annotated[
        list[str] | None,
        _kernel_option(
            metavar="MODULE",
            help="Import this module ahead of time, so that importing it in any kernel is instant. Repeatable.",
        ),
    ] = None
    track_files: Annotated[
        bool | None,
        _kernel_option(
            "--track-files/--no-track-files",
            help="By default, undoing code also puts back the files that it wrote. --no-track-files leaves "
            "them. --track-files also puts files back after a crash, and when 'langcode run' fails.",
            show_default=False,
        ),
    ] = None

    def options(self, cwd: Path | None = None, notebook: str | None = None) -> dict[str, Any]:
        """Return the flags as keywords of `Jupyter.local`, or with `--url` of `Jupyter.remote`.

        `KernelPool` takes either set. Raises `UsageError` if the flags cannot be used together.
        """
        self._check_combination(cwd)
        if notebook is not None and self.url is None:
            raise UsageError(
                "--notebook needs --url, the address of the Jupyter server on which the notebook is open. "
                "'jupyter server list' prints it."
            )
        options: dict[str, Any] = {} if notebook is None else {"notebook": notebook}
        if self.track_files is not None:
            options["track_files"] = self.track_files
        if self.url is not None:
            return options | {"url": self.url, "token": os.environ.get("JUPYTER_TOKEN")}
        options |= {"env": self.env, "sandbox": self._sandbox()}
        if limits := self._limits():
            options["limits"] = limits
        if self.preload:
            options["preload"] = self.preload
        if cwd is not None:
            options["cwd"] = cwd
        return options

    def open(self, notebook: str | None = None, **more: Any) -> Jupyter:
        """Open the session that the flags ask for. `more` has further keywords of `Jupyter.local` or `remote`."""
        from langcode.jupyter import Jupyter

        options = self.options(notebook=notebook) | more
        return Jupyter.local(**options) if self.url is None else Jupyter.remote(**options)

    def _check_combination(self, cwd: Path | None) -> None:
        values = vars(self) | {"cwd": cwd}
        given = [name.replace("_", "-") for name, value in values.items() if value]
        for name in given:
            if self.url is not None and name not in ("url", "track-files"):
                raise UsageError(f"--{name} is for kernels on this machine, and cannot go with --url.")
            if name in _NEED_SANDBOX and not self.sandbox:
                raise UsageError(f"--{name} works only in a sandbox. Add --sandbox.")

    def _sandbox(self) -> Sandbox | None:
        from langcode.jupyter import Sandbox

        if not self.sandbox:
            return None
        hosts = self.network or []
        network = True if "any" in hosts else hosts or False
        return Sandbox(network, self.read or (), self.write or (), seccomp=not self.no_seccomp)

    def _limits(self) -> Limits | None:
        from langcode.jupyter import Limits

        limits = Limits(
            memory_bytes=self.memory,
            total_memory_bytes=self.total_memory,
            disk_bytes=self.disk,
            processes=self.processes,
            cpus=self.cpus,
        )
        return None if limits == Limits() else limits


def with_kernel_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option for each field of `KernelFlags`, and pass it their values as its `flags` argument.

    typer finds a command's options in its signature, so the wrapper has a signature with the fields in place of
    `flags`. If the command has a parameter with a field's name, such as `--memory` of `autogram chat`, the
    command's parameter is used and the field keeps its default.
    """
    own = inspect.signature(command, eval_str=True).parameters
    shared = inspect.signature(KernelFlags, eval_str=True).parameters
    fields = {name: each for name, each in shared.items() if name not in own}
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
