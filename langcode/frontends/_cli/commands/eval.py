"""`langcode eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from langcode.errors import UsageError
from langcode.frontends._cli.options import KernelFlags, TimeoutOption, with_kernel_flags

_MODEL, _OUTPUT, _RUNNING = "Model", "Output", "Running"


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)


@with_kernel_flags
def evaluate(
    dataset: Annotated[Path, typer.Argument(help="CSV or JSON Lines with a question column, or HumanEval.")],
    strategy: Annotated[
        list[str] | None,
        Option(
            help="single, retry, feedback, full, resample, chat, or FILE.py:FUNCTION. Repeatable. Default: chat "
            "if every question has an expected_value, else single, retry, full and resample."
        ),
    ] = None,
    scorer: Annotated[
        list[str] | None, Option(help="A further score, as FILE.py:FUNCTION. Repeatable.")
    ] = None,
    trials: Annotated[int, Option(min=1, help="How many times each question is asked.")] = 1,
    max_attempts: Annotated[int, Option(min=1, help="Model calls that a strategy may make.")] = 3,
    max_cells: Annotated[int | None, Option(min=1, help="Cells that chat may run.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only the first questions.")] = None,
    only_verified: Annotated[
        bool, Option("--only-verified", help="Keep questions whose reference passes their public tests.")
    ] = False,
    share: Annotated[bool, Option(help="Give strategies the same reply to the same request.")] = True,
    model: Annotated[str | None, Option(help="Default: LANGCODE_MODEL.", rich_help_panel=_MODEL)] = None,
    temperature: Annotated[float | None, Option(min=0, rich_help_panel=_MODEL)] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="For each reply.", rich_help_panel=_MODEL)] = None,
    reply_format: Annotated[Literal["auto", "tool", "fenced"], Option(rich_help_panel=_MODEL)] = "auto",
    docs: Annotated[
        list[str] | None, Option(help="A site, file, folder or module. Repeatable.", rich_help_panel=_MODEL)
    ] = None,
    docs_chars: Annotated[
        int | None, Option(min=1, help="The most documentation to send.", rich_help_panel=_MODEL)
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            help="The results, which a run resumes. Default: NAME.results.jsonl.", rich_help_panel=_OUTPUT
        ),
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report.", rich_help_panel=_OUTPUT)] = None,
    chart: Annotated[
        Path | None, Option(help="Write a PNG, SVG or PDF chart.", rich_help_panel=_OUTPUT)
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Trials at once. Default: 4, or by cluster.", rich_help_panel=_RUNNING)
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="A Dask scheduler's address.", rich_help_panel=_RUNNING)
    ] = None,
    executor: Annotated[
        str | None,
        Option(help="FILE.py:FUNCTION that makes an executor of your own.", rich_help_panel=_RUNNING),
    ] = None,
    timeout: TimeoutOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Compare ways of answering on a dataset, and score their code or their values.

    Exits with 1 if any trial failed to run. Running it again runs what is missing.
    """
    from langcode import evals
    from langcode.context import Docs
    from langcode.models import OpenAIModel

    out = out or Path(f"{dataset.name.removesuffix('.gz').rsplit('.', 1)[0]}.results.jsonl")
    if chart is not None and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart takes a name that ends in .png, .svg or .pdf, not {chart}.")
    paths = [path.resolve() for path in (dataset, out, report, chart) if path is not None]
    if len(set(paths)) < len(paths):
        raise UsageError("The dataset, --out, --report and --chart must be different files.")
    questions = evals.read_dataset(dataset)[:limit]
    options: dict[str, Any] = {"kernel": flags.options()}
    if strategy:
        options["strategies"] = [_function(name) if ":" in name else name for name in strategy]
    elif all(question.has_value for question in questions):
        options["strategies"] = ["chat"]
    if executor:
        options["executor"] = _function(executor)
    if timeout:
        options["timeout"] = timeout
    if docs:
        options["docs"] = Docs.load(*docs, **({"max_chars": docs_chars} if docs_chars else {}))
    results = evals.evaluate(
        questions,
        OpenAIModel(model, temperature=temperature, max_tokens=max_tokens),
        scorers=[_function(name) for name in scorer or []],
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


def _function(name: str) -> Any:
    import runpy

    path, _, function = name.rpartition(":")
    if not Path(path).is_file():
        raise UsageError(f"{name!r} is not FILE.py:FUNCTION with a file that exists.")
    # Not imported, so that its functions travel by value to Dask workers, which lack the file.
    names = runpy.run_path(path)
    if not callable(names.get(function)):
        raise UsageError(f"{path} defines no function {function!r}.")
    return names[function]
