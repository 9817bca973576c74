"""`run --dry-run` and `run --track-files`: listing what the code changed, undoing it, and saying how that went."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator

from langcode._support.events import to_record
from langcode._support.loops import callers
from langcode._support.text import printable
from langcode.jupyter import Changes, Jupyter, RestoreReport

NOT_UNDONE = 3
"""The exit code of a dry run whose code worked, but whose undo is not complete."""


@contextlib.contextmanager
def undoing(jupyter: Jupyter, code: str, *, dry_run: bool, force: bool, json_lines: bool) -> Iterator[None]:
    """List what the block, which runs `code`, changed, and undo it: in a dry run, or else only if it fails."""
    is_kept = False
    if dry_run:
        point = jupyter.begin_trial(code, force=force)
    else:
        point = jupyter.checkpoint(exact=False, files=True, provisional=True)
    try:
        before = jupyter.take_snapshot(code, point)
        try:
            with _exiting_on_signals():
                yield
            is_kept = not dry_run
        finally:
            if not is_kept:
                try:
                    changes = jupyter.changes_since(before)
                finally:
                    report = jupyter.restore(point)
                (_print_record if json_lines else _print_text)(changes, report)
                if dry_run and point.refused:
                    print(
                        "langcode: add --force to let that through. It will not be undone.",
                        file=sys.stderr,
                    )
    finally:
        callers.run(point.aclose)
    if not is_kept and not report.complete:
        raise SystemExit(NOT_UNDONE)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack, so that the files are back by the time the command has exited."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # Not under nohup.
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _print_record(changes: Changes, report: RestoreReport) -> None:
    fields = dataclasses.asdict(changes) | dataclasses.asdict(report) | {"complete": report.complete}
    print(to_record("changes", fields), flush=True)


def _print_text(changes: Changes, report: RestoreReport) -> None:
    if report.complete:
        lines = ["── Changes, now undone ──", str(changes)]
    else:
        lines = ["── Changes ──", str(changes)] if changes or changes.unknown else []
        lines.append("── Not fully undone. This remains ──")
        lines += [f"  {name} is missing: {reason}" for name, reason in report.missing.items()]
        lines += [f"  {name} did not go back: {reason}" for name, reason in report.uncopied.items()]
        lines += [f"  {path} was left as it is: {reason}" for path, reason in report.files_left.items()]
        lines += [f"  {sentence}" for sentence in report.remaining]
    if report.kept:
        lines.append("── Someone else may have written these files, so their other version is kept ──")
        lines += [f"  {path}: {place}" for path, place in report.kept.items()]
    print(printable("\n".join(lines)), file=sys.stderr)
