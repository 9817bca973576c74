"""`langcode autogram chat` and `langcode autogram graph`."""

import dataclasses
import difflib
import json
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode._support.files import replacing
from langcode._support.sheets import read_text
from langcode._support.text import printable
from langcode.errors import AutogramError, DataError, LangcodeError, UsageError
from langcode.frontends._cli.flags import KernelFlags, MaxTokensOption, ModelOption, with_kernel_flags

if TYPE_CHECKING:
    from langcode.autograms import Autogram, AutogramConfig, MemoryObject
    from langcode.frontends._saved_state import StateFile

FileArgument = Annotated[
    Path,
    typer.Argument(exists=True, dir_okay=False, help="The autogram, as a .py file or a .csv spreadsheet."),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--settings",
        exists=True,
        dir_okay=False,
        help="A .json or .toml file of settings, such as agent_name. They are the fields of AutogramConfig.",
    ),
]

_TURN_FAILED = (
    "The conversation is back where it was before that turn, and you can answer again. "
    "Whatever the turn did to a kernel or to files remains."
)

commands = typer.Typer(
    no_args_is_help=True,
    help="Talk to an autogram (a chatbot that is written as a program), or draw its graph.",
)


@commands.command()
@with_kernel_flags
def chat(
    file: FileArgument,
    model: ModelOption = None,
    max_tokens: MaxTokensOption = None,
    memory: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="Save the conversation to this file after each turn. If the file exists, resume from it.",
        ),
    ] = None,
    config: ConfigOption = None,
    state: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="With --memory: save the kernel's variables to this file too, and load them when resuming.",
        ),
    ] = None,
    *,
    flags: KernelFlags,
) -> None:
    """Talk to an autogram in the terminal.

    Each line that you type is one turn. The chat ends when the autogram finishes, or at the end of the input.

    The autogram's own Python always runs with your permissions.

    So does the code that its run_code and code_agent nodes send to a kernel, unless you pass --sandbox or --url.
    """
    from langcode.autograms import MemoryObject
    from langcode.frontends._saved_state import StateFile
    from langcode.models import as_model

    flags.options()  # Report flags that clash now, even if the autogram never starts a kernel.
    autogram = _load_autogram(
        file,
        config,
        model=as_model(model, max_tokens=max_tokens) if model or max_tokens else None,
        jupyter=flags.open if flags != KernelFlags() else None,
    )
    if state is not None and memory is None:
        raise UsageError(
            "--state needs --memory: saved variables are loaded only when a saved conversation is resumed."
        )
    state_file = StateFile(state)
    with state_file.locked():
        if memory is not None and memory.exists():
            conversation = MemoryObject.from_json(memory.read_bytes(), autogram)
            state_file.load(conversation.load_kernel)
            typer.echo(
                f"The conversation in {memory} {'is over' if conversation.finished else 'goes on'}.", err=True
            )
        else:
            conversation = _take_turn(autogram, "", None, memory, state_file)
        while not conversation.finished:
            try:
                line = input(f"{autogram.config.user_name}: " if sys.stdin.isatty() else "")
            except EOFError:
                break
            conversation = _take_turn(autogram, line, conversation, memory, state_file)


@commands.command()
def graph(
    file: FileArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="The page to write. Default: the autogram's file name, ending in .html."
        ),
    ] = None,
    category: Annotated[
        str | None, typer.Option(help="Draw only the nodes that have this state_category.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Draw an autogram's graph as a web page that works offline, and print the page's path."""
    from langcode.autograms import visualize_autogram

    typer.echo(visualize_autogram(_load_autogram(file, config), output or file.stem, category))


def _load_autogram(file: Path, config: Path | None, **options: Any) -> "Autogram":
    from langcode.autograms import read_autogram

    sys.path.insert(0, str(file.resolve().parent))  # Let it import the modules beside it, as a script can.
    return read_autogram(file, autogram_config=_read_config(config) if config else None, **options)


def _read_config(path: Path) -> "AutogramConfig":
    from pydantic import TypeAdapter, ValidationError

    from langcode.autograms import AutogramConfig

    try:
        settings = (tomllib.loads if path.suffix.lower() == ".toml" else json.loads)(read_text(path))
    except ValueError as error:
        raise DataError(
            f"{path} cannot be read: {error}. Settings are JSON, or TOML in a .toml file."
        ) from None
    if not isinstance(settings, dict):
        raise DataError(f'{path} must hold settings by name, such as {{"agent_name": "Tutor"}}.')
    known = [field.name for field in dataclasses.fields(AutogramConfig)]
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise DataError(f"{path}: there is no setting {name!r}.{hint}")
    try:
        return TypeAdapter(AutogramConfig).validate_python(settings)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first.get("ctx", {}).get("error") or f"{first['loc'][0]}: {first['msg']}."
        raise DataError(f"{path}: {reason}") from None


def _take_turn(
    autogram: "Autogram",
    line: str,
    conversation: "MemoryObject | None",
    memory_file: Path | None,
    state_file: "StateFile",
) -> "MemoryObject":
    """Send the user's line, print the reply as it comes, and save and return the conversation.

    If the turn fails, a user at a terminal can try again. With piped input, the command ends.
    """
    label = f"{autogram.config.agent_name}: "
    try:
        with autogram.stream(line, conversation) as stream:
            try:
                for piece in stream:
                    print(label + printable(piece), end="", flush=True)
                    label = ""
            finally:
                if not label:  # Some of the reply was printed, so end its line.
                    print(flush=True)
    except LangcodeError as error:
        if conversation is not None and sys.stdin.isatty():
            typer.echo(f"langcode: {error}\n{_TURN_FAILED}", err=True)
            return conversation
        if not isinstance(error, AutogramError):
            raise
        typer.echo(f"langcode: {error}", err=True)
        raise typer.Exit(1) from None
    conversation = stream.result[1]
    state_file.save(conversation.save_kernel)
    if memory_file is not None:
        with replacing(memory_file) as saved:
            saved.write(conversation.to_json().encode())
    return conversation
