"""Reads the first line of `%%ask` and `%%isolated`."""

import argparse
import shlex
from datetime import timedelta
from typing import NoReturn

import typer

from langcode.errors import UsageError
from langcode.frontends._cli.flags import parse_duration

DEFAULT_TIMEOUT = "60s"


class MagicParser(argparse.ArgumentParser):
    """Has the arguments that both magics take. It raises `UsageError` where argparse would end the process."""

    def __init__(self, magic: str, description: str) -> None:
        super().__init__(magic, description=description, add_help=False)
        self.add_argument(
            "names",
            nargs="*",
            metavar="VARIABLE",
            help="The variables to work on. A second kernel gets copies of them.",
        )
        self.add_argument("-h", "--help", action="store_true", help="Show this text.")
        self.add_argument(
            "-t", "--timeout", type=_duration, help="Stop a cell after this long, such as 30s or 500ms."
        )
        self.add_argument(
            "--fresh", action="store_true", help="Start a new conversation, and a new second kernel."
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See {self.prog} --help.")

    def read(self, line: str) -> argparse.Namespace:
        try:
            words = shlex.split(line.replace(",", " "))  # Names may be separated by commas too.
        except ValueError:
            self.error("The first line takes options and the names of variables. The rest goes below it")
        arguments = self.parse_intermixed_args(words)
        if getattr(arguments, "chat", False) and arguments.tests:
            self.error("--tests cannot go with --chat, which answers in words and has no code to test")
        return arguments


def _duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except typer.BadParameter as error:
        raise argparse.ArgumentTypeError(error.message) from None


def cell_timeout(arguments: argparse.Namespace, setting: str) -> timedelta:
    """The limit for each cell: that of `--timeout`, or else the setting `Langcode.timeout`."""
    try:
        return parse_duration(arguments.timeout or setting)
    except typer.BadParameter as error:
        raise UsageError(f"Langcode.timeout: {error.message}") from None


def no_such_variable(name: str) -> UsageError:
    return UsageError(
        f"This notebook has no variable {name!r}. The first line takes the names of variables, "
        "and the question or the code goes below it."
    )


ASK = MagicParser(
    "%%ask",
    "Have a model answer the question below this line, by writing and running code. In the langcode kernel it works "
    "on the live variables, and %undo takes it back. In any other, it works on copies in a second kernel.",
)
ASK.add_argument("--chat", action="store_true", help="Answer in words, instead of with code.")
ASK.add_argument(
    "--review", action="store_true", help="Show what the code changed, and ask whether to keep the changes."
)
ASK.add_argument(
    "--insert",
    action="store_true",
    help="Add the code as a cell, even if this question has added one before.",
)
ASK.add_argument(
    "--tests",
    metavar="VARIABLE",
    help="A variable that holds Python tests, as a string, which the code must pass.",
)

ISOLATED = MagicParser(
    "%%isolated",
    "Run this cell in a second kernel, so that a hang or a crash cannot cost the notebook its variables.",
)
ISOLATED.add_argument(
    "-o",
    "--out",
    nargs="+",
    default=[],
    metavar="VARIABLE",
    help="Copy these variables back to the notebook afterwards.",
)
