"""`langcode kernel`: installs a kernelspec for the langcode kernel, and is the program that a kernelspec runs."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from langcode._support.kernel_environment import find_python
from langcode.errors import UsageError
from langcode.frontends._cli.flags import KernelFlags, with_kernel_flags

commands = typer.Typer(no_args_is_help=True, help="The Jupyter kernel that can undo a cell.")

_SIZES = ("memory", "total_memory", "disk")


def kernelspec(python: str, display_name: str, arguments: list[str]) -> dict[str, object]:
    """Return the content of a `kernel.json`. `-P` keeps files beside a notebook from hiding the front's modules."""
    return {
        "argv": [python, "-P", "-m", "langcode", "kernel", "start", "{connection_file}", *arguments],
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "message",
        "metadata": {"debugger": False, "supported_encryption": ["curve"]},
    }


@commands.command()
@with_kernel_flags
def install(
    flags: KernelFlags,
    name: Annotated[
        str, typer.Option(help="The kernel's name: letters, digits, dots, dashes and underscores.")
    ],
    display_name: Annotated[
        str | None, typer.Option(help="What Jupyter's launcher shows. Default: Python (NAME).")
    ] = None,
    prefix: Annotated[
        Path | None,
        typer.Option(help="Install in PREFIX/share/jupyter, as for a JupyterHub. Default: for this user."),
    ] = None,
) -> None:
    """Add a langcode kernel for another environment, or one with a sandbox or limits.

    Installing langcode has already added the kernel "langcode", for its own environment.
    """
    from jupyter_client.kernelspec import KernelSpecManager

    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name, re.IGNORECASE | re.ASCII):
        raise UsageError(
            f"{name!r} cannot be a kernel's name. Use letters, digits, dots, dashes and underscores."
        )
    _refuse_url(flags)
    specs = KernelSpecManager()
    if name.lower() in specs.find_kernel_specs() and "langcode" not in specs.get_kernel_spec(name).argv:
        raise UsageError(f"There is another kind of kernel named {name!r}. Choose a different name.")
    with flags.open():  # A kernel that cannot start is easier to mend here than from a notebook.
        pass
    spec = kernelspec(sys.executable, display_name or f"Python ({name})", _as_arguments(flags))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2))
        place = specs.install_kernel_spec(str(folder), user=prefix is None, prefix=str(prefix or "") or None)
    print(f"Installed the kernel {name.lower()} in {place}")


@commands.command()
@with_kernel_flags
def start(
    flags: KernelFlags,
    connection_file: Annotated[str, typer.Argument(help="The file in which Jupyter names the ports.")],
) -> None:
    """Run the kernel. Jupyter does this for you, when you open a notebook."""
    from langcode.frontends._notebook_kernel import run_kernel

    _refuse_url(flags)
    run_kernel(connection_file, flags.options())


def _refuse_url(flags: KernelFlags) -> None:
    if flags.url is not None:
        raise UsageError(
            "--url cannot go with a kernel, which runs on the same machine as its Jupyter server."
        )


def _as_arguments(flags: KernelFlags) -> list[str]:
    """Write the flags as a command line again. Paths become absolute, since a kernel starts beside its notebook."""
    arguments = []
    for field in dataclasses.fields(flags):
        value, flag = getattr(flags, field.name), field.name.replace("_", "-")
        if value == field.default:
            continue
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif field.name == "env":
            arguments.append(f"--env={find_python(value)}")
        elif field.name in _SIZES:
            arguments.append(f"--{flag}={value >> 20}MB")
        else:
            for each in value if isinstance(value, list) else [value]:
                arguments.append(f"--{flag}={os.path.abspath(each) if isinstance(each, Path) else each}")
    return arguments
