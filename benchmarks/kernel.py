"""The executor beside plain jupyter_client with a stock ipykernel, in one run. Each figure is a median."""

import argparse
import compileall
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from baseline import Baseline

import langcode
from langcode.jupyter import Jupyter, KernelPool

IMPORTS = "import pandas, matplotlib.pyplot"
PRINTS = "for n in range(20_000): print(n, flush=True)"
STAMP = "import time; time.sleep(0.02); print(time.monotonic()); time.sleep(0.3)"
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

    @property
    def ratio(self):
        return self.baseline / self.ours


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


def our_start(code, open_session):
    time.sleep(0.1)  # Lets the last kernel finish ending, and a pool refill.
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


def measure(kernels):
    firsts = [[first_kernel(which) for which in FIRST] for _ in range(7)]
    yield Row(
        "A process's first kernel, to its first result", *map(statistics.median, zip(*firsts, strict=True)), 1
    )
    start = median(lambda: baseline_start("1+1"), 7)
    yield Row("Each later kernel", start, median(lambda: our_start("1+1", Jupyter.local), 21), 15)
    yield Row(
        "The same with pandas and pyplot imported",
        median(lambda: baseline_start(IMPORTS), 5),
        median(
            lambda: our_start(IMPORTS, lambda: Jupyter.local(preload=["pandas", "matplotlib.pyplot"])), 21
        ),
        30,
    )
    with KernelPool() as pool:
        yield Row("A kernel from a pool", start, median(lambda: our_start("1+1", pool.acquire), 21), 60)
    with contextlib.closing(Baseline()) as kernel, Jupyter.local() as jupyter:
        trips = [median(lambda run=run: timed(run, "1+1"), 500) for run in (kernel.run, jupyter.run_cell)]
        yield Row("1+1 round trip", *trips, 2.5)
        runners = (kernel.run, our_runner(jupyter))
        yield Row(
            "20,000 flushed prints",
            *(median(lambda run=run: prints(run, run != kernel.run), 3) for run in runners),
            30,
        )
        yield Row(
            "Delay from print to event", *(median(lambda run=run: delay(run), 9) for run in runners), 10
        )
    save, restore = time_travel(15)
    yield Row("Checkpoint with 1 GiB, against a start", start, save, 25)
    yield Row("Restore of it, against a start", start, restore, 12)
    yield Row(f"Private memory of an idle kernel, {kernels} open", *private_memory(kernels), 2, "MiB")


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    names = [row.name for row in rows]
    axes.barh(names, [row.ratio for row in rows], color="#3b6ea5", height=0.6, label="measured")
    axes.scatter(
        [row.target for row in rows], names, marker="|", s=260, lw=2.5, color="#f0a030", label="target"
    )
    for row in rows:
        axes.annotate(
            f"{row.ratio:,.1f}x", (max(row.ratio, row.target), row.name), (6, -3), textcoords="offset points"
        )
    axes.set(
        xscale="log",
        xlim=(0.8, 3 * max(row.ratio for row in rows)),
        xlabel="Times better than stock ipykernel",
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=100, help="how many to open for the memory figure")
    parser.add_argument("--plot", type=Path, help="write a chart here")
    options = parser.parse_args()
    compileall.compile_dir(Path(langcode.__file__).parent, quiet=1)
    print("| Measure | Baseline | langcode | Ratio | Target |\n|---|---|---|---|---|")
    rows = []
    for row in measure(options.kernels):
        rows.append(row)
        figures = [f"{value:,.{1 if value < 100 else 0}f} {row.unit}" for value in (row.baseline, row.ours)]
        missed = " (missed)" * (row.ratio < row.target)
        print(
            "", row.name, *figures, f"{row.ratio:.1f}", f"{row.target:g}{missed}", "", sep=" | ", flush=True
        )
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
