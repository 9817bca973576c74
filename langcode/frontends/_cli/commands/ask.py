"""`langcode ask`: a question, answered with code that is checked and repaired."""

import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from langcode._support.text import printable
from langcode.errors import UsageError
from langcode.frontends._cli.options import (
    JsonOption,
    KernelFlags,
    StateOption,
    TimeoutOption,
    with_kernel_flags,
)
from langcode.frontends._cli.output import DEFAULT_IMAGES, EventPrinter, tracking_beside
from langcode.frontends._cli.sources import read_script
from langcode.frontends._cli.state import StateFile

if TYPE_CHECKING:
    from langcode.agent import AgentEvent, Attempt, Verdict

_CATCH_UP_SECONDS = 5


def register(app: typer.Typer) -> None:
    app.command()(ask)


@with_kernel_flags
def ask(
    question: Annotated[
        str, typer.Argument(help="What the code should do. A - reads it from standard input.")
    ],
    model: Annotated[str | None, typer.Option(help="The model's name. Default: LANGCODE_MODEL.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Limit for each of the model's replies.")
    ] = None,
    max_attempts: Annotated[int, typer.Option(min=1, help="How often the model may try.")] = 3,
    tests: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A Python file of tests to pass.")
    ] = None,
    docs: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="A site, file, folder or module to answer from. Repeatable."),
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="With --sandbox or --url: copy this to the kernel. Repeatable."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save the solution as a .py or .ipynb file.")
    ] = None,
    images: Annotated[Path, typer.Option(file_okay=False, help="The folder for plots.")] = DEFAULT_IMAGES,
    state: StateOption = None,
    review: Annotated[
        bool, typer.Option("--review", help="Show what the solution changed, and ask whether to keep that.")
    ] = False,
    timeout: TimeoutOption = None,
    json_lines: JsonOption = False,
    *,
    flags: KernelFlags,
) -> None:
    """Have a model write code for QUESTION, run it, and repair it until it works.

    The code runs with your permissions, in this folder, unless you pass --sandbox or --url.
    """
    from langcode.agent import CodeAgent, headline
    from langcode.agent._checks.grading import DEFAULT_TIMEOUT
    from langcode.models import OpenAIModel

    if output is not None and output.suffix.lower() not in (".py", ".ipynb"):
        raise UsageError(f"--output must end in .py or .ipynb, not {output.name!r}.")
    if file and not (flags.sandbox or flags.url):
        raise UsageError("--file is for --sandbox and --url. Here, name the file's path in the question.")
    if review and question == "-":
        raise UsageError(
            "--review reads your answer from standard input, so the question cannot come from there."
        )
    writer = OpenAIModel(model, max_tokens=max_tokens)
    writer.check_key()  # So that a missing one is reported before any docs are crawled.
    question = sys.stdin.read() if question == "-" else question
    test_source = None if tests is None else read_script(str(tests))
    context = None
    if docs:
        from langcode.context import Docs

        context = Docs.load(*docs)

    tracking = {"track_files": tracking_beside(images)} if review or flags.track_files is not False else {}
    show, state_file = _Narrator(json_lines, images), StateFile(state)
    with state_file.locked(), flags.open(**tracking) as jupyter:
        state_file.load(jupyter.load)
        for path in file or ():
            jupyter.files.write(path.name, path)
        agent = CodeAgent(
            writer,
            jupyter,
            docs=context,
            max_attempts=max_attempts,
            timeout=timeout or DEFAULT_TIMEOUT,
            review=show.review if review else None,
        )
        with agent.stream(question, test_source) as stream:
            for event in stream:
                show(event)
        run = stream.result
        if run.success:
            state_file.save(jupyter.save)
    if not json_lines:
        show.say(headline(run.stop_reason, len(run.attempts), run.usage), bold=True)
    if output is not None and run.solution is not None:
        (run.to_script if output.suffix.lower() == ".py" else run.to_notebook)(output)
    raise typer.Exit(0 if run.success else 1)


class _Narrator:
    """The code's own output goes where it would go in a script. The story around it goes to stderr."""

    def __init__(self, json_lines: bool, images: Path) -> None:
        self._json_lines = json_lines
        self._print_output = EventPrinter(json_lines, images)
        self._has_spoken = False
        self._in_line = False
        self._told: list[Verdict] = []
        self._progress = threading.Condition()

    def __call__(self, event: "AgentEvent") -> None:
        self._show(event)
        if event.type == "check_finished":
            with self._progress:
                self._told.append(event.verdict)
                self._progress.notify()

    def review(self, attempt: "Attempt") -> bool:
        """Called in another thread, which may be ahead of what has been printed."""
        with self._progress:
            self._progress.wait_for(lambda: self._told[-1:] == attempt.verdicts[-1:], _CATCH_UP_SECONDS)
        self.say("── Changes ──", bold=True)
        self.say(str(attempt.changes))
        typer.echo("Keep these changes? [y/N] ", err=True, nl=False)
        # Unbuffered: after Ctrl-C, Python could not exit while this thread held the lock of `sys.stdin`.
        with open(0, "rb", buffering=0, closefd=False) as keyboard:
            answer = keyboard.readline()
            if not keyboard.isatty():
                typer.echo(err=True)
        return answer.strip().lower() in (b"y", b"yes")

    def _show(self, event: "AgentEvent") -> None:
        from langcode import agent
        from langcode.jupyter import ExecutionEvent

        match event:
            case ExecutionEvent():
                self._print_output(event)
            case _ if self._json_lines:
                print(event.to_json(), flush=True)
            case agent.AttemptStarted():
                self._has_spoken = False
                self.say(f"── Attempt {event.attempt} ──", bold=True)
            case agent.ModelText() if event.text:
                self._has_spoken, self._in_line = True, not event.text.endswith("\n")
                typer.secho(printable(event.text), err=True, nl=False, dim=True)
            case agent.SolutionWritten():
                if not self._has_spoken:  # A tool call has no text to stream.
                    self.say(f"{event.solution.prefix}\n\n{event.solution.source}".strip(), dim=True)
                self.say("── Running ──", bold=True)
            case agent.CheckFinished():
                self._tell(event.verdict)
            case agent.AttemptFinished(rolled_back=True):
                self.say("The kernel was rolled back.\n")
            case agent.AttemptFinished(rollback_error=str(reason)):
                self.say(f"The kernel was not fully rolled back. {reason}\n")
            case agent.RunFinished():
                for warning in event.warnings:
                    self.say(f"Warning: {warning}", fg="yellow")

    def _tell(self, verdict: "Verdict") -> None:
        if verdict.passed:
            if verdict.tests:
                self.say(f"{len(verdict.tests)} of {len(verdict.tests)} tests passed.", fg="green")
            return
        # A cell's traceback has been printed with its output. A timeout or a crash is in the last line.
        lines = verdict.feedback.splitlines()
        self.say(f"Failed: {lines[-1] if verdict.check == 'execution' else verdict.feedback}", fg="red")
        if verdict.hints:
            self.say(verdict.hints, fg="yellow")

    def say(self, text: str, *, fg: str | None = None, bold: bool = False, dim: bool = False) -> None:
        start, self._in_line = "\n" if self._in_line else "", False
        typer.secho(start + printable(text), err=True, fg=fg, bold=bold, dim=dim)
