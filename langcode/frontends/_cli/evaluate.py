"""`langcode eval`, which runs `langcode.evals.evaluate` and writes its reports."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from langcode.errors import UsageError
from langcode.frontends._cli.flags import MODEL_HELP, KernelFlags, duration_option, with_kernel_flags


def _model_option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Model", **settings)


def _output_option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Output", **settings)


def _running_option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Running", **settings)


@with_kernel_flags
def evaluate(
    dataset: Annotated[
        Path,
        typer.Argument(
            help="The questions: a CSV or JSON Lines file with a 'question' column, or HumanEval's data file."
        ),
    ],
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A strategy to try, from the list above, or your own as FILE.py:FUNCTION. Repeatable. Default: "
            "chat if every question has an expected_value, and otherwise single, retry, full and resample.",
        ),
    ] = None,
    scorer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FUNCTION",
            help="Also score each answer with your function, as FILE.py:FUNCTION. Repeatable.",
        ),
    ] = None,
    trials: Annotated[int, typer.Option(min=1, help="How many times each strategy tries each question.")] = 1,
    max_attempts: Annotated[
        int, typer.Option(min=1, help="How many times a strategy other than chat may call the model.")
    ] = 3,
    max_cells: Annotated[
        int | None, typer.Option(min=1, help="How many cells the chat strategy may run. Default: 8.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="Ask and count only this many questions, from the dataset's start."),
    ] = None,
    only_verified: Annotated[
        bool,
        typer.Option(
            "--only-verified", help="Use only the questions whose reference answer passes their public tests."
        ),
    ] = False,
    share: Annotated[
        bool,
        typer.Option(
            help="When strategies send the model the same request, ask once and give them the same reply."
        ),
    ] = True,
    model: Annotated[
        str | None,
        _model_option(MODEL_HELP, metavar="NAME"),
    ] = None,
    temperature: Annotated[float | None, _model_option("The model's sampling temperature.", min=0)] = None,
    max_tokens: Annotated[
        int | None, _model_option("The most tokens that the model may write in one reply.", min=1)
    ] = None,
    reply_format: Annotated[
        Literal["auto", "tool", "fenced"],
        _model_option("Whether the model gives its code in a tool call or in a fenced Markdown block."),
    ] = "auto",
    docs: Annotated[
        list[str] | None,
        _model_option(
            "Documentation for the model to read: a URL, a file, a folder or a module's name. Repeatable.",
            metavar="SOURCE",
        ),
    ] = None,
    docs_chars: Annotated[
        int | None, _model_option("The most characters of documentation to send with a question.", min=1)
    ] = None,
    out: Annotated[
        Path | None,
        _output_option("The file that each trial's result is added to. Default: DATASET.results.jsonl."),
    ] = None,
    report: Annotated[Path | None, _output_option("Write an HTML report to this file.")] = None,
    chart: Annotated[
        Path | None, _output_option("Draw the scores as a bar chart in this .png, .svg or .pdf file.")
    ] = None,
    concurrency: Annotated[
        int | None,
        _running_option("How many trials run at once. Default: 4, or twice a Dask cluster's threads.", min=1),
    ] = None,
    scheduler: Annotated[
        str | None, _running_option("Run the trials on the Dask cluster at this address.", metavar="ADDRESS")
    ] = None,
    executor: Annotated[
        str | None,
        _running_option(
            "Run the code in executors that your function returns, as FILE.py:FUNCTION.", metavar="FUNCTION"
        ),
    ] = None,
    timeout: Annotated[
        timedelta | None,
        duration_option(
            "Stop a cell or a test that runs for longer than this, such as 30s or 500ms.", show_default="60s"
        ),
    ] = None,
    *,
    flags: KernelFlags,
) -> None:
    """Have a model answer a dataset of questions with several strategies, and compare their scores.

    The strategies differ in what happens after a wrong answer:
      single    Nothing: the model gets one attempt.
      retry     If the code raises, the model is shown the traceback.
      feedback  As retry, and the model is shown failed tests too.
      full      As feedback, with all of the agent's hints.
      resample  The model gets the same request again, and no feedback.
      chat      The model runs cells until it can answer.

    The exit code is 1 if any trial failed to run. Repeat the command to run only the trials that are missing.
    """
    from langcode import evals
    from langcode.context import Docs
    from langcode.models import as_model

    out = out or Path(f"{dataset.name.removesuffix('.gz').rsplit('.', 1)[0]}.results.jsonl")
    if chart is not None and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart takes a name that ends in .png, .svg or .pdf, not {chart}.")
    paths = [path.resolve() for path in (dataset, out, report, chart) if path is not None]
    if len(set(paths)) < len(paths):
        raise UsageError("The dataset, --out, --report and --chart must be different files.")
    questions = evals.read_dataset(dataset)[:limit]
    options: dict[str, Any] = {"kernel": flags.options()}
    if strategy:
        options["strategies"] = [_load_function(name) if ":" in name else name for name in strategy]
    elif all(question.has_value for question in questions):
        options["strategies"] = ["chat"]
    if executor:
        options["executor"] = _load_function(executor)
    if timeout:
        options["timeout"] = timeout
    if docs:
        options["docs"] = Docs.load(*docs, **({"max_chars": docs_chars} if docs_chars else {}))
    results = evals.evaluate(
        questions,
        as_model(model, temperature=temperature, max_tokens=max_tokens),
        scorers=[_load_function(name) for name in scorer or []],
        trials=trials,
        out=out,
        max_attempts=max_attempts,
        max_cells=max_cells,
        reply_format=reply_format,
        share=share,
        only_verified=only_verified,
        concurrency=concurrency,
        scheduler=scheduler,
        **options,
    )
    typer.echo(f"{results}\n\nThe trials are in {out}.")
    if report is not None:
        results.to_html(report)
    if chart is not None:
        results.plot(chart)
    raise typer.Exit(1 if results.failed else 0)


def _load_function(name: str) -> Any:
    """Return the function that a flag names as "FILE.py:FUNCTION"."""
    import runpy

    path, _, function = name.rpartition(":")
    if not Path(path).is_file():
        raise UsageError(f"{name!r} does not name an existing file. Write it as FILE.py:FUNCTION.")
    # The file is run, and not imported, so that its functions are pickled whole. Dask workers lack the file.
    names = runpy.run_path(path)
    if not callable(names.get(function)):
        raise UsageError(f"{path} defines no function {function!r}.")
    return names[function]
