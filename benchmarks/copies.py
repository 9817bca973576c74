"""What checkpoints by copy, `save` and `load` cost, against plain pickle in the same kernel.

    python benchmarks/copies.py [--mib 1024] [--library pandas|polars]

An open SQLite file keeps each session from forking. Files go in the temporary folder, and are not flushed to disk.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import threading
import time

import psutil

from langcode.jupyter import Jupyter

NO_FORK = "import os, pickle, sqlite3, numpy as np; database = sqlite3.connect('open.db')"
FRAME = "import {0}; frame = {0}.DataFrame({{name: np.random.rand({1} << 14) for name in 'abcdefgh'}})"
DUMP = "with open('plain.pickle', 'wb') as file: pickle.dump(frame, file, 5)"
LOAD = "with open('plain.pickle', 'rb') as file: frame = pickle.load(file)"


def run(jupyter, code):
    result = jupyter.run_cell(code)
    assert not result.error, result.text


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


@contextlib.contextmanager
def session(setup, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        Jupyter.local(None, 600_000, cwd=folder, **options) as jupyter,
    ):
        run(jupyter, f"{NO_FORK}\n{setup}")
        yield jupyter, folder


def memory_during(jupyter, work):
    """Samples of the host's and the kernel's memory together. The first is from before the work."""
    processes = psutil.Process(), psutil.Process(jupyter.evaluate("os.getpid()"))
    samples, done = [], threading.Event()

    def sample():
        samples.append(sum(process.memory_info().rss for process in processes))

    def watch():
        while not done.wait(0.02):
            sample()

    sample()
    thread = threading.Thread(target=watch)
    thread.start()
    work()
    done.set()
    thread.join()
    sample()
    return samples


def saving(frame, size):
    """Prints its ratios, and returns the time of `pickle.dump`."""
    times = {name: [] for name in ("dump", "save", "unpickle", "load")}
    with session(frame) as (jupyter, folder):
        state = os.path.join(folder, "a.state")
        saved = memory_during(jupyter, lambda: jupyter.save(state))
        run(jupyter, "del frame")
        loaded = memory_during(jupyter, lambda: jupyter.load(state))
        for _ in range(3):
            os.remove(state)
            times["dump"].append(seconds(run, jupyter, DUMP))
            run(jupyter, "del frame")
            times["unpickle"].append(seconds(run, jupyter, LOAD))
            os.remove(os.path.join(folder, "plain.pickle"))
            times["save"].append(seconds(jupyter.save, state))
            run(jupyter, "del frame")
            times["load"].append(seconds(jupyter.load, state))
    dump, save, unpickle, load = map(statistics.median, times.values())
    print(f"save: {save:.2f} s, {save / dump:.2f} times pickle.dump (target 1.5)")
    print(f"load: {load:.2f} s, {load / unpickle:.2f} times pickle.load (target 1.5)")
    growth = (max(saved) - saved[0]) / size, (max(loaded) - loaded[0] - size) / size
    print("peak memory beyond the data: {:.2f} of it to save, {:.2f} to load (target 0.25)".format(*growth))
    return dump


def trivial_cell(setup):
    """A session copies after it has answered, so a run of cells is timed: each waits for the copy before it."""
    with session(setup, recover=True) as (jupyter, _):
        run(jupyter, "n = 0")
        return statistics.median(seconds(run, jupyter, "n += 1") for _ in range(20))


def space(frame):
    with session(frame) as (jupyter, _):
        store, points, sizes = jupyter._session.checkpoints.copies.store, [], []
        for number in range(100):
            run(jupyter, f"n = {number}")
            points.append(jupyter.checkpoint(exact=False))
            sizes.append(store.size)
        assert not points[0].exact
    print(f"100 checkpoints: {sizes[-1] / sizes[0]:.3f} times the space of one (target 1.2)")


def checkpoint_and_restore(setup):
    with session("") as (jupyter, _):
        empty = jupyter.checkpoint(exact=False)
        run(jupyter, setup)
        start = time.perf_counter()
        point = jupyter.checkpoint(exact=False)
        jupyter.restore(empty)
        jupyter.restore(point)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the frame")
    parser.add_argument("--library", choices=["pandas", "polars"], default="pandas")
    options = parser.parse_args()
    mib = options.mib
    frame = FRAME.format(options.library, mib)

    dump = saving(frame, mib << 20)
    cell = trivial_cell(frame)
    print(
        f"a trivial cell with recover=True: {cell * 1000:.1f} ms, {cell / dump:.3f} of pickle.dump (target 0.1)"
    )
    dicts = mib * 3000
    cell = trivial_cell(f"rows = [{{'n': n}} for n in range({dicts})]")
    print(f"the same beside {dicts:,} small dicts: {cell * 1000:.1f} ms")
    space(frame)
    for what, setup, amount in (
        ("variables", "globals().update({{f'v{{n}}': [n] for n in range({})}})".format, max(mib, 100)),
        ("data", lambda amount: FRAME.format(options.library, amount), max(mib // 10, 1)),
    ):
        few, many = (checkpoint_and_restore(setup(amount * factor)) for factor in (1, 10))
        print(f"ten times the {what}: {few:.2f} s, then {many:.2f} s, {many / few:.1f} times (target 10)")


if __name__ == "__main__":
    main()
