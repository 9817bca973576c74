"""`langcode ask`, which runs a `CodeAgent` on one question and shows its attempts in the terminal."""

import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode._support.text import printable
from langcode.errors import UsageError
from langcode.frontends._cli.flags import (
    JsonOption,
    KernelFlags,
    MaxTokensOption,
    ModelOption,
    NotebookOption,
    StateOption,
    timeout_option,
    with_kernel_flags,
)
from langcode.frontends._cli.printing import DEFAULT_IMAGES, EventPrinter, tracking_without_own_files

if TYPE_CHECKING:
    from langcode.agent import AgentEvent, Attempt, Verdict

_CATCH_UP_SECONDS = 5


@with_kernel_flags
def ask(
    question: Annotated[
        str, typer.Argument(help="What you want the code to do. Give - to read it from standard input.")
    ],
    model: ModelOption = None,
    max_tokens: MaxTokensOption = None,
    max_attempts: Annotated[int, typer.Option(min=1, help="How many attempts the model gets.")] = 3,
    tests: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A Python file of tests that the code must pass."),
    ] = None,
    docs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="Documentation for the model to read: a URL, a file, a folder or a module's name. Repeatable.",
        ),
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            metavar="PATH",
            help="With --sandbox or --url: copy this file into the kernel's working folder. Repeatable.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save the model's code to this .py or .ipynb file.")
    ] = None,
    images: Annotated[
        Path, typer.Option(file_okay=False, help="The folder to save plots and other images in.")
    ] = DEFAULT_IMAGES,
    state: StateOption = None,
    review: Annotated[
        bool,
        typer.Option(
            "--review",
            help="List the variables and files that the code changed, and undo the changes unless you answer y.",
        ),
    ] = False,
    timeout: Annotated[timedelta | None, timeout_option("60s")] = None,
    json_lines: JsonOption = False,
    notebook: NotebookOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Have a model write code that answers a question, run the code, and repair it until it works.

    The code runs in the current folder with your permissions, unless you pass --sandbox or --url.

    Set OPENAI_API_KEY first. To use another OpenAI-compatible server, set OPENAI_BASE_URL. For --model
    anthropic:NAME or google:NAME, set ANTHROPIC_API_KEY or GEMINI_API_KEY.
    """
    from langcode.agent import CodeAgent, headline
    from langcode.frontends._cli.scripts import read_script
    from langcode.frontends._saved_state import StateFile
    from langcode.models import as_model

    if output is not None and output.suffix.lower() not in (".py", ".ipynb"):
        raise UsageError(f"--output must end in .py or .ipynb, not {output.name!r}.")
    if file and not (flags.sandbox or flags.url):
        raise UsageError(
            "--file is for --sandbox and --url. Without them the code can open the file itself, "
            "so give its path in the question."
        )
    if review and question == "-":
        raise UsageError(
            "--review reads your answer from standard input, so the question cannot come from there."
        )
    flags.options(notebook=notebook)  # Report flags that do not go together before any slow step.
    writer = as_model(model, max_tokens=max_tokens)
    writer.check_key()  # Report a missing API key now, and not after a slow crawl of the docs.
    question = sys.stdin.read() if question == "-" else question
    test_source = None if tests is None else read_script(str(tests))
    context = None
    if docs:
        from langcode.context import Docs

        context = Docs.load(*docs)

    covers_files = review or flags.track_files is not False
    tracking = {"track_files": tracking_without_own_files(images)} if covers_files else {}
    show, state_file = _AttemptPrinter(json_lines, images), StateFile(state)
    agent_options: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
    with state_file.locked(), flags.open(notebook, **tracking) as jupyter:
        state_file.load(jupyter.load)
        for path in file or ():
            jupyter.files.write(path.name, path)
        agent = CodeAgent(
            writer,
            jupyter,
            docs=context,
            max_attempts=max_attempts,
            review=show.review if review else None,
            **agent_options,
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
        write = run.to_script if output.suffix.lower() == ".py" else run.to_notebook
        write(output)
    raise typer.Exit(0 if run.success else 1)


class _AttemptPrinter:
    """Call it with each event of an agent to print that event.

    What the code prints goes to stdout or stderr, as it would from a script. Everything else, such as the model's
    text and the headings, goes to stderr, so that stdout can be piped.
    """

    def __init__(self, json_lines: bool, images: Path) -> None:
        self._json_lines = json_lines
        self._print_output = EventPrinter(json_lines, images)
        self._has_streamed_text = False
        self._is_mid_line = False
        self._printed_verdicts: list[Verdict] = []
        self._verdict_printed = threading.Condition()

    def __call__(self, event: "AgentEvent") -> None:
        self._show(event)
        if event.type == "check_finished":
            with self._verdict_printed:
                self._printed_verdicts.append(event.verdict)
                self._verdict_printed.notify()

    def review(self, attempt: "Attempt") -> bool:
        """Show what the attempt changed, and ask the user whether to keep the changes."""
        # The agent calls this in another thread. Wait until the attempt's last event has been printed.
        with self._verdict_printed:
            self._verdict_printed.wait_for(
                lambda: self._printed_verdicts[-1:] == attempt.verdicts[-1:], _CATCH_UP_SECONDS
            )
        self.say("── Changes ──", bold=True)
        self.say(str(attempt.changes))
        typer.echo("Keep these changes? [y/N] ", err=True, nl=False)
        # Reading `sys.stdin` would hold its lock, and Python could then not exit after Ctrl-C.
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
                self._has_streamed_text = False
                self.say(f"── Attempt {event.attempt} ──", bold=True)
            case agent.ModelText() if event.text:
                self._has_streamed_text, self._is_mid_line = True, not event.text.endswith("\n")
                typer.secho(printable(event.text), err=True, nl=False, dim=True)
            case agent.SolutionWritten():
                # If the model gave its code in a tool call, no text was streamed.
                if not self._has_streamed_text:
                    self.say(f"{event.solution.prefix}\n\n{event.solution.source}".strip(), dim=True)
                self.say("── Running ──", bold=True)
            case agent.CheckFinished():
                self._print_verdict(event.verdict)
            case agent.AttemptFinished(rolled_back=True):
                self.say("The kernel was rolled back.\n")
            case agent.AttemptFinished(rollback_error=str(reason)):
                self.say(f"The kernel was not fully rolled back. {reason}\n")
            case agent.RunFinished():
                for warning in event.warnings:
                    self.say(f"Warning: {warning}", fg="yellow")

    def _print_verdict(self, verdict: "Verdict") -> None:
        if verdict.passed:
            if verdict.tests:
                self.say(f"{len(verdict.tests)} of {len(verdict.tests)} tests passed.", fg="green")
            return
        # For a failed cell, the traceback has been printed already. The feedback's last line names the
        # exception, the timeout or the crash.
        lines = verdict.feedback.splitlines()
        self.say(f"Failed: {lines[-1] if verdict.check == 'execution' else verdict.feedback}", fg="red")
        if verdict.hints:
            self.say(verdict.hints, fg="yellow")

    def say(self, text: str, *, fg: str | None = None, bold: bool = False, dim: bool = False) -> None:
        """Print text to stderr, on a line of its own."""
        start = "\n" if self._is_mid_line else ""
        self._is_mid_line = False
        typer.secho(start + printable(text), err=True, fg=fg, bold=bold, dim=dim)
