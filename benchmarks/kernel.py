"""The executor beside plain jupyter_client with a stock ipykernel, and beside Monty and Sandlock, in one run."""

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

import psutil
from baseline import Baseline, stock_start
from peers import Monty, Sandlock
from table import HEADER, Row, median_of, plot, timed

import langcode
from langcode import CodeAgent
from langcode.jupyter import Jupyter, KernelPool, Sandbox

IMPORTS = "import pandas, matplotlib.pyplot"
PRINTS = "for n in range(20_000): print(n, flush=True)"
STAMP = "import time; time.sleep(0.02); print(time.monotonic()); time.sleep(0.3)"
PRELOAD = ["pandas", "matplotlib.pyplot"]
PAUSE_SECONDS = 0.2
"""Between two starts that are not back to back. In it the last kernel ends, and a spare kernel or sandbox is made."""
FIRST_STOCK = "from baseline import Baseline; k = Baseline(); k.run('1+1')"
FIRST_OURS = "from langcode.jupyter import Jupyter; k = Jupyter.local(); k.run_cell('1+1')"
a_stock_start = functools.partial(stock_start, "1+1")


def run(jupyter, code):
    result = jupyter.run_cell(code)
    assert not result.error, result.text
    return result.text


def first_kernel(code):
    """In a new process, from before the library is imported."""
    code = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t); k.close()"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent))


def start(open_session, code="1+1", pause=PAUSE_SECONDS):
    time.sleep(pause)
    began = time.perf_counter()
    with open_session() as jupyter:
        run(jupyter, code)
        return time.perf_counter() - began


def burst(count):
    """The mean time of a start, when the kernels are opened with no pause and all stay open."""
    with contextlib.ExitStack() as stack:
        return statistics.mean(
            timed(lambda: run(stack.enter_context(Jupyter.local()), "1+1")) for _ in range(count)
        )


def in_new_folder(measure):
    with tempfile.TemporaryDirectory() as folder:
        return measure(folder)


def starts(stack):
    yield Row("A process's first kernel", lambda: first_kernel(FIRST_STOCK), lambda: first_kernel(FIRST_OURS))
    monty, tokens = Monty(stack), map(str, itertools.count())
    by_monty = {"Monty": median_of(20, monty.start)}
    yield Row("Each later kernel", a_stock_start, median_of(3, start, Jupyter.local), by_monty)
    yield Row(
        "The same with pandas and pyplot",
        lambda: stock_start(IMPORTS),
        median_of(3, start, lambda: Jupyter.local(preload=PRELOAD), IMPORTS),
    )
    yield Row(
        "A kernel with its own `environ`",
        a_stock_start,
        median_of(3, start, lambda: Jupyter.local(environ={"TOKEN": next(tokens)})),
    )
    yield Row("Kernels back to back", a_stock_start, median_of(40, start, Jupyter.local, "1+1", 0), by_monty)
    yield Row("Each of 20 that all stay open", a_stock_start, lambda: burst(20))
    with KernelPool() as pool:
        yield Row("A kernel from a pool", a_stock_start, median_of(3, start, pool.acquire), by_monty)
    command = [Path(sys.executable).with_name("langcode"), "run", "-c", "print(1)"]
    yield Row(
        "`langcode run`, the whole process *",
        a_stock_start,
        lambda: timed(subprocess.check_output, command),
        {"Monty": monty.command},
    )


def sandboxes(stack):
    monty, sandlock = Monty(stack), Sandlock()
    peers = {"Monty": median_of(20, monty.start), "Sandlock": median_of(5, sandlock.start)}

    def sandboxed(**options):
        return lambda: Jupyter.local(sandbox=Sandbox(), **options)

    yield Row("A sandboxed kernel", a_stock_start, median_of(3, start, sandboxed()), peers)
    yield Row(
        "A sandbox with pandas and pyplot",
        lambda: stock_start(IMPORTS),
        median_of(3, start, sandboxed(preload=PRELOAD), IMPORTS),
        {"Sandlock": lambda: in_new_folder(lambda folder: sandlock.start(folder, IMPORTS))},
    )
    yield Row("Sandboxes back to back", a_stock_start, median_of(40, start, sandboxed(), "1+1", 0), peers)
    peers = {
        "Monty": median_of(20, in_new_folder, monty.start),
        "Sandlock": median_of(5, in_new_folder, sandlock.start),
    }
    for name, times, pause in (
        ("A sandbox around a given folder", 3, PAUSE_SECONDS),
        ("Those back to back", 40, 0),
    ):
        ours = median_of(times, in_new_folder, lambda folder, p=pause: start(sandboxed(cwd=folder), pause=p))
        yield Row(name, a_stock_start, ours, peers)


def prints(run_cell, must_be_whole):
    pieces = []
    elapsed = timed(run_cell, PRINTS, pieces.append)
    assert not must_be_whole or "".join(pieces).split() == [str(number) for number in range(20_000)]
    return elapsed


def delay(run_cell):
    delays = []
    run_cell(STAMP, lambda text: text.strip() and delays.append(time.monotonic() - float(text)))
    return delays[0]


def cells(stack):
    stock, monty = stack.enter_context(contextlib.closing(Baseline())), Monty(stack)
    jupyter = stack.enter_context(Jupyter.local())

    def stream(code, on_text):
        for event in jupyter.stream_cell(code):
            on_text(event.content)

    yield Row(
        "`1+1` round trip",
        median_of(100, timed, stock.run, "1+1"),
        median_of(100, timed, run, jupyter, "1+1"),
        {"Monty": median_of(100, monty.cell, "1+1")},
    )
    with Jupyter.local(recover=True) as recovering:
        # `n += 1` makes a new state each time, which `n = 1` does only once.
        for code in ("n = 1", "n += 1"):
            yield Row(
                f"`{code}` with `recover=True`, back to back",
                median_of(100, timed, stock.run, code),
                median_of(100, timed, run, recovering, code),
                {"Monty": median_of(100, monty.recoverable_cell, code)},
            )
    yield Row(
        "20,000 flushed prints", lambda: prints(stock.run, False), lambda: prints(stream, True), most_rounds=3
    )
    yield Row("Delay from `print` to its event", lambda: delay(stock.run), lambda: delay(stream))


def with_frame(mebibytes, **options):
    jupyter = Jupyter.local(**options)
    run(jupyter, f"import numpy, pandas; frame = pandas.DataFrame(numpy.random.rand({mebibytes << 14}, 8))")
    return jupyter


def checkpoint(jupyter, pause=0.1):
    time.sleep(pause)
    began = time.perf_counter()
    with jupyter.checkpoint():
        return time.perf_counter() - began


def restore(jupyter, pause=0.1):
    """Up to the result of the next cell."""
    with jupyter.checkpoint() as point:
        time.sleep(pause)
        return timed(jupyter.restore, point) + timed(run, jupyter, "1+1")


def preview(jupyter):
    time.sleep(0.1)
    began = time.perf_counter()
    with jupyter.preview("frame.iloc[5, 0] = -1.0") as tried:
        assert [each.name for each in tried.changes.variables] == ["frame"] and tried.report.complete
        return time.perf_counter() - began


def attempt(agent):
    time.sleep(0.1)
    began = time.perf_counter()
    assert agent.run("What is the first value in `frame`?").success
    return time.perf_counter() - began


async def instant_model(messages):
    return "```python\nprint(frame.iloc[0, 0])\n```"


def undo(stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    with with_frame(1024, cwd=folder) as jupyter:
        yield Row("A checkpoint beside a 1 GiB frame *", a_stock_start, median_of(3, checkpoint, jupyter))
        yield Row("Restoring it *", a_stock_start, median_of(3, restore, jupyter))
        yield Row("A preview that changes one of its values *", a_stock_start, median_of(3, preview, jupyter))
    with with_frame(400, cwd=folder) as jupyter, CodeAgent(instant_model, jupyter) as agent:
        yield Row("An attempt that reads a 400 MiB frame *", a_stock_start, median_of(3, attempt, agent))


def memory(stack):
    theirs, ours = [], []
    for _ in range(20):
        kernel = stack.enter_context(contextlib.closing(Baseline()))
        kernel.run("1+1")
        kernel.client.stop_channels()  # Their heartbeats would crowd the rest of the run.
        theirs.append(kernel.manager.provisioner.pid)
        ours.append(int(run(stack.enter_context(Jupyter.local()), "import os; os.getpid()")))

    def private(pids):
        return lambda: statistics.median(psutil.Process(pid).memory_full_info().uss for pid in pids) / 2**20

    yield Row("Private memory of an idle kernel, 20 open", private(theirs), private(ours), unit="MiB")


def checkpoints(stack):
    """Here the baseline is langcode's own simpler case."""
    plain, other = (stack.enter_context(Jupyter.local()) for _ in range(2))
    for _ in range(200):
        restore(other, 0)
    yield Row(
        "A restore after 200 others, against a new session's",
        median_of(3, restore, plain),
        median_of(3, restore, other),
    )
    run(other, "import duckdb; db = duckdb.connect()")
    yield Row(
        "A checkpoint with DuckDB, against one without",
        median_of(3, checkpoint, plain),
        median_of(3, checkpoint, other),
    )


def main():
    groups = {group.__name__: group for group in (starts, sandboxes, cells, undo, memory, checkpoints)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, help="measure one group of rows")
    parser.add_argument("--rounds", type=int, default=7, help="how often a row's measures take turns")
    parser.add_argument(
        "--plot", type=Path, help="write a chart of the rows that compare with a stock kernel"
    )
    options = parser.parse_args()
    compileall.compile_dir(Path(langcode.__file__).parent, quiet=1)
    print(HEADER)
    against_stock = []
    for name in [options.only] if options.only else groups:
        with contextlib.ExitStack() as stack:
            for row in groups[name](stack):
                row.ours()  # This starts a template, and sends the kernel the code that it needs.
                result = row.measure(options.rounds)
                print(result, flush=True)
                if groups[name] is not checkpoints:
                    against_stock.append(result)
    if options.plot:
        plot(against_stock, options.plot)


if __name__ == "__main__":
    main()
