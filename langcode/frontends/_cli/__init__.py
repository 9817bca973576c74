"""The `langcode` command.

Each command is a typer function in a module of its own, except that `servers.py` has the three that run a server.
`flags.py` has the options that commands share, and `printing.py` shows a cell's output. `scripts.py` does the work of
`langcode run`.

`--help` prints a command's docstring. typer keeps the line breaks in it, so each paragraph is written on one line.

Start-up time matters here, so a command imports the rest of langcode only when it runs.
"""

import atexit
import gc
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

__all__ = ["main"]

_COMMANDS = ("run", "ask", "eval", "mcp", "serve", "server", "kernel", "doctor", "autogram")
_NO_PLAIN_KERNEL = ("--env", "--sandbox", "--url", "--kernel", "--preload", "--help")
"""With these flags, a command has no use for a template of this interpreter."""


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    arguments = sys.argv[1:]
    try:
        if arguments[:1] == ["run"]:
            _hasten(arguments)
        elif arguments[:2] == ["kernel", "start"] and arguments[2:]:
            from langcode._kernel.shell.interactive import VARIABLE

            _hasten(arguments, {VARIABLE: os.path.abspath(arguments[2])})
        _run_and_explain_errors(arguments)
    except KeyboardInterrupt:
        sys.exit(130)


def _hasten(arguments: list[str], notebook_environ: dict[str, str] | None = None) -> None:
    """Shorten the start and the exit of `langcode run` and of the langcode kernel."""
    if not any(word.startswith(_NO_PLAIN_KERNEL) for word in arguments):
        from langcode._support.launching import start_early

        start_early(notebook_environ, inherit_environ=notebook_environ is not None)
    # Python would otherwise search every module for garbage as it exits. None of it is the user's, since their code
    # runs in the kernel.
    atexit.register(gc.freeze)


def _run_and_explain_errors(arguments: list[str]) -> None:
    from langcode.errors import CellTimeoutError, LangcodeError

    try:
        _run_command(arguments)
    except (LangcodeError, OSError) as error:
        print(f"langcode: {error}", file=sys.stderr)
        sys.exit(124 if isinstance(error, CellTimeoutError) else 2)


def _run_command(arguments: list[str]) -> None:
    # `run` and `kernel start` without flags do without typer. Importing typer, and the pydantic that it loads,
    # takes about as long as starting a kernel.
    match arguments:
        case ["run", "-c" | "--code", code]:
            from langcode.frontends._cli.scripts import run_source

            run_source(code=code)
        case ["run", file] if file == "-" or not file.startswith("-"):
            from langcode.frontends._cli.scripts import run_source

            run_source(file)
        case ["kernel", "start", file] if not file.startswith("-"):
            from langcode.frontends._notebook_kernel import run_kernel

            run_kernel(file, {})
        case [name, *_] if name in _COMMANDS:
            _build_app((name,))(prog_name="langcode")
        case _:
            _build_app()(prog_name="langcode")


def _build_app(names: tuple[str, ...] = _COMMANDS) -> "typer.Typer":
    """Make a typer app with the named commands. A command starts sooner if the others are not imported."""
    import typer

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root() -> None:
        """Run Python in Jupyter kernels, or have a model write and run it for you.

        To begin, try: langcode run -c "print(6 * 7)"

        Exit codes:
          0    Success
          1    The code raised an exception, or the agent found no solution
          2    A wrong flag, or something is not set up
          3    A dry run could not be fully undone
          124  A cell timed out
          130  Stopped with Ctrl-C
        """

    if "run" in names:
        from langcode.frontends._cli.run import run

        app.command()(run)
    if "ask" in names:
        from langcode.frontends._cli.ask import ask

        app.command()(ask)
    if "eval" in names:
        from langcode.frontends._cli.evaluate import evaluate

        app.command("eval")(evaluate)
    if "mcp" in names:
        from langcode.frontends._cli.servers import mcp

        app.command()(mcp)
    if "serve" in names:
        from langcode.frontends._cli.servers import serve

        app.command()(serve)
    if "server" in names:
        from langcode.frontends._cli.servers import server

        app.command()(server)
    if "kernel" in names:
        from langcode.frontends._cli import kernel

        app.add_typer(kernel.commands, name="kernel")
    if "doctor" in names:
        from langcode.frontends._cli.doctor import doctor

        app.command()(doctor)
    if "autogram" in names:
        from langcode.frontends._cli.autogram import commands

        app.add_typer(commands, name="autogram")
    return app
