"""`langcode autogram`: talk to an autogram, or draw it."""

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
from langcode.frontends._cli.options import KernelFlags, with_kernel_flags
from langcode.frontends._cli.state import StateFile

if TYPE_CHECKING:
    from langcode.autograms import Autogram, AutogramConfig, MemoryObject

FileArgument = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="An autogram: a .py file or a .csv sheet.")
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--settings",
        exists=True,
        dir_okay=False,
        help="A .json or .toml file of AutogramConfig's settings.",
    ),
]

_TURN_FAILED = (
    "The conversation is back where it was before that turn, and you can answer again. "
    "Whatever the turn did to a kernel or to files remains."
)


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Talk to an autogram, or draw its graph.")
    group.command()(chat)
    group.command()(graph)
    app.add_typer(group, name="autogram")


@with_kernel_flags
def chat(
    file: FileArgument,
    model: Annotated[str | None, typer.Option(help="The model's name. Default: LANGCODE_MODEL.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Limit for each of the model's replies.")
    ] = None,
    memory: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Save the conversation here after each turn, and resume from it."),
    ] = None,
    config: ConfigOption = None,
    state: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Save the kernel's variables here after each turn, and load them."),
    ] = None,
    *,
    flags: KernelFlags,
) -> None:
    """Hold a conversation with FILE, one line of standard input a turn, until either ends.

    The autogram's own Python runs with your permissions. So does the code that its run_code and code_agent
    nodes send to a kernel, unless you pass --sandbox or --url.
    """
    from langcode.autograms import MemoryObject
    from langcode.models import OpenAIModel

    flags.options()  # Refuses flags that clash, even if no kernel is ever needed.
    autogram = _read(
        file,
        config,
        model=OpenAIModel(model, max_tokens=max_tokens) if model or max_tokens else None,
        jupyter=flags.open if flags != KernelFlags() else None,
    )
    if state is not None and memory is None:
        raise UsageError(
            "--state goes with --memory, which holds the conversation that the variables are for."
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
            conversation = _turn(autogram, "", None, memory, state_file)
        while not conversation.finished:
            try:
                line = input(f"{autogram.config.user_name}: " if sys.stdin.isatty() else "")
            except EOFError:
                break
            conversation = _turn(autogram, line, conversation, memory, state_file)


def graph(
    file: FileArgument,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The page to write. Default: FILE's name, with .html.")
    ] = None,
    category: Annotated[str | None, typer.Option(help="Draw only the nodes of this state_category.")] = None,
    config: ConfigOption = None,
) -> None:
    """Draw FILE's graph as a web page that works offline, and print the page's path."""
    from langcode.autograms import visualize_autogram

    typer.echo(visualize_autogram(_read(file, config), output or file.stem, category))


def _read(file: Path, config: Path | None, **options: Any) -> "Autogram":
    from langcode.autograms import read_autogram

    sys.path.insert(0, str(file.resolve().parent))  # As for a script, so that it can import its neighbours.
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
        raise DataError(f'{path} must hold settings by name, as in {{"agent_name": "Tutor"}}.')
    known = [field.name for field in dataclasses.fields(AutogramConfig)]
    for name in (name for name in settings if name not in known):
        close = "".join(f" Did you mean {it!r}?" for it in difflib.get_close_matches(name, known, 1))
        raise DataError(f"{path}: there is no setting {name!r}.{close}")
    try:
        return TypeAdapter(AutogramConfig).validate_python(settings)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first.get("ctx", {}).get("error") or f"{first['loc'][0]}: {first['msg']}."
        raise DataError(f"{path}: {reason}") from None


def _turn(
    autogram: "Autogram",
    line: str,
    conversation: "MemoryObject | None",
    path: Path | None,
    state_file: StateFile,
) -> "MemoryObject":
    label = f"{autogram.config.agent_name}: "
    try:
        with autogram.stream(line, conversation) as stream:
            try:
                for piece in stream:
                    print(label + printable(piece), end="", flush=True)
                    label = ""
            finally:
                print(end="" if label else "\n", flush=True)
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
    if path is not None:
        with replacing(path) as saved:
            saved.write(conversation.to_json().encode())
    return conversation
