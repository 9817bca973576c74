"""The langcode kernel beside a stock ipykernel, both through plain jupyter_client, in one run."""

import argparse
import compileall
import contextlib
import itertools
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from analysis import CELLS, write_table
from jupyter_client.manager import start_new_kernel
from table import Row, timed

import langcode

OPEN_DATABASE = "import sqlite3; database = sqlite3.connect('notes.db')"
"""An open database file rules out exact checkpoints."""
FRAME = "import numpy as np, pandas as pd; df = pd.DataFrame(np.ones((2**24, 8)), columns=list('abcdefgh'))"
TYPING_SECONDS = 2
"""The time that a person takes to see a mistake and type `%undo`."""


class Notebook:
    def __init__(self, kernel_name, folder):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.manager, self.client = start_new_kernel(kernel_name=kernel_name, cwd=folder, **quiet)

    def run(self, code):
        """Run a cell, and return the text that it displays."""
        shown = []

        def hook(message):
            shown.append(message["content"].get("data", {}).get("text/plain", ""))

        reply = self.client.execute_interactive(code, output_hook=hook, timeout=300)["content"]
        assert reply["status"] == "ok", (code, reply)
        return "".join(shown)

    def run_all(self, cells):
        """Send all the cells at once, as JupyterLab does, and wait for the last reply."""
        for code in cells:
            self.client.execute(code)
        for code in cells:
            reply = self.client.get_shell_msg(timeout=300)["content"]
            assert reply["status"] == "ok", (code, reply)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()


@contextlib.contextmanager
def notebook(kernel_name):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Notebook(kernel_name, folder)) as kernel,
    ):
        kernel.folder = Path(folder)
        yield kernel


def start(kernel_name):
    began = time.perf_counter()
    with notebook(kernel_name) as kernel:
        kernel.run("1+1")
        return time.perf_counter() - began


def round_trips(stack):
    stock, ours = (stack.enter_context(notebook(name)) for name in ("python3", "langcode"))

    def back_to_back(kernel, code):
        kernel.run("n = 0")
        seconds = timed(lambda: [kernel.run(code) for _ in range(100)]) / 100
        time.sleep(3 if kernel is ours else 0)  # Its steps are compared now, and not during the other's turn.
        return seconds

    yield Row(
        "A small cell's round trip, `n += 1`, back to back",
        lambda: back_to_back(stock, "n += 1"),
        lambda: back_to_back(ours, "n += 1"),
    )


def starts(stack):
    yield Row("Starting the kernel, to its first result", lambda: start("python3"), lambda: start("langcode"))


def analyses(stack, kishu_path=None):
    table = write_table(Path(stack.enter_context(tempfile.TemporaryDirectory())))

    def run_all(kernel_name, first="pass"):
        with notebook(kernel_name) as kernel:
            (kernel.folder / table.name).symlink_to(table)
            (kernel.folder / "analysis.ipynb").write_text(EMPTY_NOTEBOOK)
            kernel.run(first)
            return timed(kernel.run_all, CELLS)

    yield Row("Run All, exact", lambda: run_all("python3"), lambda: run_all("langcode"))
    yield Row(
        "Run All, by copy",
        lambda: run_all("python3", OPEN_DATABASE),
        lambda: run_all("langcode", OPEN_DATABASE),
    )
    if kishu_path:
        yield Row(
            "Run All, with Kishu in the place of langcode",
            lambda: run_all("python3"),
            lambda: run_all("python3", KISHU.format(path=kishu_path)),
        )


EMPTY_NOTEBOOK = '{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}'
KISHU = """import os, sys
os.environ.update(KISHU_PATH_ROOT=os.getcwd(), ENV_KISHU_TEST_MODE="1", TEST_NOTEBOOK_PATH="analysis.ipynb")
sys.path.append({path!r})
import kishu
kishu.init_kishu(os.path.abspath("analysis.ipynb"))"""
"""In its test mode, Kishu needs no server, and does not wait for a browser to save the notebook."""


def undoing(stack):
    kernel, numbers = stack.enter_context(notebook("langcode")), itertools.count(2)
    kernel.run(FRAME)

    def undo(code, pause):
        kernel.run(code.format(next(numbers)))
        time.sleep(pause)
        began = time.perf_counter()
        shown = kernel.run("%undo")
        seconds = time.perf_counter() - began
        assert (
            shown.startswith("Undone")
            and kernel.run("df.shape, float(df.iat[5, 5])") == "((16777216, 8), 1.0)"
        )
        time.sleep(TYPING_SECONDS)
        return seconds

    for name, code, pause in (
        (
            "`%undo` of a dropped column, beside a 1 GiB frame *",
            "df.drop(columns='a', inplace=True)",
            TYPING_SECONDS,
        ),
        ("The same with no pause before it *", "df.drop(columns='a', inplace=True)", 0),
        ("`%undo` of one changed value *", "df.iat[5, 5] = {}", TYPING_SECONDS),
    ):
        yield Row(name, lambda: start("python3"), lambda code=code, pause=pause: undo(code, pause))


def main():
    groups = {group.__name__: group for group in (round_trips, starts, analyses, undoing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"Any of {', '.join(groups)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="Take only the rows whose names have this text.")
    parser.add_argument("--kishu", help="A folder from `pip install --target FOLDER kishu`.")
    options = parser.parse_args()
    compileall.compile_dir(Path(langcode.__file__).parent, quiet=1)
    print("| Measure | Stock | langcode | Times as long |\n|---|---|---|---|")
    for name in options.groups or groups:
        with contextlib.ExitStack() as stack:
            rows = analyses(stack, options.kishu) if name == "analyses" else groups[name](stack)
            for result in (row.measure(options.rounds) for row in rows if options.only in row.name):
                ratios = sorted(1 / ratio for ratio in result.ratios)
                spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                figures = (result.figure("baseline"), result.figure("langcode"))
                print(f"| {result.row.name} | {' | '.join(figures)} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
