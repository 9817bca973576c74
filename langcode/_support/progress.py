"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, shown: bool | None) -> Iterator[Callable[[int, int], None]]:
    """Yield a function `advance(done, total)` that moves the bar. With `shown=None`, it shows only in a terminal or
    notebook.
    """
    # The plain bar, which notebooks show too: tqdm's and rich's notebook forms need ipywidgets.
    from tqdm import tqdm

    delay = 0 if shown else 1  # By default, work that takes under a second shows no bar.
    if shown is None:
        shown = type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    bar = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            bar = tqdm(desc=label, initial=done, total=total, unit="", delay=delay)
        bar.total = total
        bar.update(done - bar.n)

    try:
        yield advance if shown else lambda done, total: None
    finally:
        if bar is not None:
            bar.close()
