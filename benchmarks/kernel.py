"""The executor beside plain jupyter_client with a stock ipykernel, in one run. Each figure is a median."""

import argparse
import compileall
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from baseline import Baseline

import langcode
from langcode.jupyter import Jupyter, KernelPool, Sandbox

IMPORTS = "import pandas, matplotlib.pyplot"
PRINTS = "for n in range(20_000): print(n, flush=True)"
STAMP = "import time; time.sleep(0.02); print(time.monotonic()); time.sleep(0.3)"
PRELOAD = ["pandas", "matplotlib.pyplot"]
PAUSE_SECONDS = 0.2
"""Between two starts. In it the last kernel ends, and a spare kernel or sandbox is made."""
FIRST = {
    "baseline": "from baseline import Baseline; k = Baseline(); k.run('1+1')",
    "langcode": "from langcode.jupyter import Jupyter; k = Jupyter.local(); k.run_cell('1+1')",
}


class Row(NamedTuple):
    name: str
    baseline: float
    ours: float
    target: float
    unit: str = "ms"
    is_cost: bool = False
    """Whether the baseline is langcode's own simpler case, and the target the most that ours may cost over it."""

    @property
    def ratio(self):
        return self.ours / self.baseline if self.is_cost else self.baseline / self.ours

    @property
    def is_missed(self):
        return self.ratio > self.target if self.is_cost else self.ratio < self.target


def median(measure, times):
    return statistics.median(measure() for _ in range(times))


def timed(work, *args):
    start = time.perf_counter()
    work(*args)
    return (time.perf_counter() - start) * 1000


def first_kernel(which):
    """In a new process, from before the library is imported."""
    code = f"import time; t = time.perf_counter(); {FIRST[which]}; print(time.perf_counter() - t); k.close()"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)) * 1000


def baseline_start(code):
    start = time.perf_counter()
    with contextlib.closing(Baseline()) as kernel:
        kernel.run(code)
        return (time.perf_counter() - start) * 1000


def our_start(code, open_session, pause=PAUSE_SECONDS):
    time.sleep(pause)
    start = time.perf_counter()
    with open_session() as jupyter:
        assert not jupyter.run_cell(code).error
        return (time.perf_counter() - start) * 1000


def our_runner(jupyter):
    def run(code, on_text):
        for event in jupyter.stream_cell(code):
            on_text(event.content)

    return run


def prints(run, must_be_whole):
    pieces = []
    elapsed = timed(run, PRINTS, pieces.append)
    assert not must_be_whole or "".join(pieces).split() == [str(number) for number in range(20_000)]
    return elapsed


def delay(run):
    delays = []
    run(STAMP, lambda text: text.strip() and delays.append(time.monotonic() - float(text)))
    return delays[0] * 1000


def time_travel(times):
    with Jupyter.local() as jupyter:
        assert not jupyter.run_cell("import numpy; data = numpy.ones(2**27)").error
        saves, restores = [], []
        for _ in range(times):
            time.sleep(0.1)
            start = time.perf_counter()
            with jupyter.checkpoint() as point:
                saves.append((time.perf_counter() - start) * 1000)
                time.sleep(0.1)
                start = time.perf_counter()
                jupyter.restore(point)
                assert jupyter.run_cell("data.nbytes").text == str(2**30)
                restores.append((time.perf_counter() - start) * 1000)
    return statistics.median(saves), statistics.median(restores)


def private_memory(count):
    """MiB that only an idle kernel holds, with `count` of each kind open."""
    with contextlib.ExitStack() as stack:
        theirs, ours = [], []
        for _ in range(count):
            kernel = stack.enter_context(contextlib.closing(Baseline()))
            kernel.run("1+1")
            kernel.client.stop_channels()  # A hundred heartbeats would crowd the rest of the run.
            theirs.append(kernel.manager.provisioner.pid)
            ours.append(int(stack.enter_context(Jupyter.local()).run_cell("import os; os.getpid()").text))
        return [
            statistics.median(psutil.Process(pid).memory_full_info().uss for pid in pids) / 2**20
            for pids in (theirs, ours)
        ]


def starts(few, many):
    firsts = [[first_kernel(which) for which in FIRST] for _ in range(few)]
    yield Row(
        "A process's first kernel, to its first result", *map(statistics.median, zip(*firsts, strict=True)), 1
    )
    stock = {code: median(lambda code=code: baseline_start(code), few) for code in ("1+1", IMPORTS)}
    tokens = map(str, itertools.count())
    cases = [
        ("Each later kernel", "1+1", Jupyter.local, 50),
        ("The same with pandas and pyplot", IMPORTS, lambda: Jupyter.local(preload=PRELOAD), 100),
        ("A sandboxed kernel", "1+1", lambda: Jupyter.local(sandbox=Sandbox()), 20),
        (
            "A sandbox with pandas and pyplot",
            IMPORTS,
            lambda: Jupyter.local(sandbox=Sandbox(), preload=PRELOAD),
            50,
        ),
        ("A kernel with its own environ", "1+1", lambda: Jupyter.local(environ={"TOKEN": next(tokens)}), 20),
    ]
    for name, code, open_session, target in cases:
        yield Row(name, stock[code], median(functools.partial(our_start, code, open_session), many), target)
    start = stock["1+1"]
    yield Row(
        "Kernels back to back, with no pause",
        start,
        median(lambda: our_start("1+1", Jupyter.local, 0), many),
        50,
    )
    with tempfile.TemporaryDirectory() as folder:
        in_folder = functools.partial(Jupyter.local, cwd=folder, sandbox=Sandbox())
        ours = median(lambda: our_start("1+1", in_folder), many)
    yield Row("A sandbox around a given folder, which has no spare", start, ours, 20)
    with KernelPool() as pool:
        yield Row("A kernel from a pool", start, median(lambda: our_start("1+1", pool.acquire), many), 60)
    command = [Path(sys.executable).with_name("langcode"), "run", "-c", "print(1)"]
    ours = median(lambda: timed(subprocess.check_output, command), few)
    yield Row("langcode run, the whole process, against a start", start, ours, 1)
    save, restore = time_travel(many)
    yield Row("Checkpoint with 1 GiB, against a start", start, save, 25)
    yield Row("Restore of it, against a start", start, restore, 12)


def cells(few, many):
    with contextlib.closing(Baseline()) as kernel, Jupyter.local() as jupyter:
        trips = [
            median(lambda run=run: timed(run, "1+1"), 25 * many) for run in (kernel.run, jupyter.run_cell)
        ]
        yield Row("1+1 round trip", *trips, 5)
        runners = (kernel.run, our_runner(jupyter))
        floods = (median(lambda run=run: prints(run, run != kernel.run), min(few, 3)) for run in runners)
        yield Row("20,000 flushed prints", *floods, 30)
        yield Row(
            "Delay from print to event", *(median(lambda run=run: delay(run), few) for run in runners), 10
        )


def checkpoints(few, many):
    def trip(jupyter):
        return median(lambda: timed(jupyter.run_cell, "1+1"), 5 * many)

    def save(jupyter):
        time.sleep(0.05)
        start = time.perf_counter()
        with jupyter.checkpoint():
            return (time.perf_counter() - start) * 1000

    with Jupyter.local() as plain, Jupyter.local(recover=True) as recovering:
        yield Row(
            "1+1 with recover=True, against a plain cell", trip(plain), trip(recovering), 4, is_cost=True
        )
        without = median(lambda: save(plain), many)
        assert not plain.run_cell("import duckdb; db = duckdb.connect()").error
        loaded = median(lambda: save(plain), many)
        yield Row("A checkpoint with DuckDB, against one without", without, loaded, 2, is_cost=True)
    with Jupyter.local() as jupyter:
        restores = []
        for _ in range(200):
            with jupyter.checkpoint() as point:
                restores.append(timed(jupyter.restore, point))
            jupyter.run_cell("1+1")
    first, last = statistics.median(restores[:20]), statistics.median(restores[-20:])
    yield Row("Restores 180 to 200 of a chain, against the first 20", first, last, 1.1, is_cost=True)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [row.name for row in rows]
    axes.barh(names, [row.ratio for row in rows], color="#3b6ea5", height=0.6)
    for row in rows:
        axes.annotate(f"{row.ratio:,.1f}x", (row.ratio, row.name), (6, -3), textcoords="offset points")
    axes.set(
        xscale="log",
        xlim=(0.4, 3 * max(row.ratio for row in rows)),
        xlabel="Times better than stock ipykernel",
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (starts, cells, checkpoints)}
    parser.add_argument("--only", choices=[*parts, "memory"], help="measure one group of rows")
    parser.add_argument(
        "--times", type=int, default=7, help="repeats of a slow measure; quick ones get three times more"
    )
    parser.add_argument("--kernels", type=int, default=20, help="how many to open for the memory figure")
    parser.add_argument(
        "--plot", type=Path, help="write a chart of the rows that compare with stock ipykernel"
    )
    options = parser.parse_args()
    name = f"Private memory of an idle kernel, {options.kernels} open"
    parts["memory"] = lambda *_: [Row(name, *private_memory(options.kernels), 2, "MiB")]
    compileall.compile_dir(Path(langcode.__file__).parent, quiet=1)
    print("| Measure | Baseline | langcode | Ratio | Target |\n|---|---|---|---|---|")
    rows = []
    for part in [options.only] if options.only else parts:
        for row in parts[part](options.times, 3 * options.times):
            rows.append(row)
            figures = [
                f"{value:,.{1 if value < 100 else 0}f} {row.unit}" for value in (row.baseline, row.ours)
            ]
            target = f"{row.target:g}" + " at most" * row.is_cost + " (missed)" * row.is_missed
            print("", row.name, *figures, f"{row.ratio:.1f}", target, "", sep=" | ", flush=True)
    if options.plot:
        plot([row for row in rows if not row.is_cost], options.plot)


if __name__ == "__main__":
    main()
