"""The `langcode` command."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from langcode.errors import CellTimeoutError, LangcodeError
from langcode.frontends._cli import commands

if TYPE_CHECKING:
    import typer

__all__ = ["main"]


def _build_app() -> "typer.Typer":
    import pkgutil

    import typer

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root() -> None:
        """Run code in Jupyter kernels, and have a model write it.

        Exit codes: 0 success, 1 the code or the agent failed, 2 usage or set-up, 3 a dry run was not
        fully undone, 124 timeout, 130 Ctrl-C.
        """

    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    # A command starts sooner without the others.
    for name in [name for name in sys.argv[1:2] if name in names] or names:
        import_module(f"{commands.__name__}.{name}").register(app)
    return app


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    try:
        # typer, with the pydantic that it loads, takes about as long to import as a kernel takes to start.
        match sys.argv[1:]:
            case ["run", "-c" | "--code", code]:
                import_module(f"{__name__}._running").run_source(code=code)
            case ["run", file] if file == "-" or not file.startswith("-"):
                import_module(f"{__name__}._running").run_source(file)
            case _:
                _build_app()(prog_name="langcode")
    except KeyboardInterrupt:
        sys.exit(130)
    except (LangcodeError, OSError) as error:
        print(f"langcode: {error}", file=sys.stderr)
        sys.exit(124 if isinstance(error, CellTimeoutError) else 2)
