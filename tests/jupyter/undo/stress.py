"""Random cells, an outside writer, restores, commits, a full disk and kills, checked against a plain model.

    python -m tests.jupyter.undo.stress WAY [--seed 0] [--rounds 200]

WAY is `watched`, `sandboxed` or `scanned`. After each round:

- No outside write is lost. It is in place, or, if its author could not be known, where the report says.
- If the report is complete, the folder is as it was before the cells (or after them, for a commit).
- If it is not, every path that differs is named in it, and some fault or outside write accounts for that.

It runs itself under bubblewrap, which gives it small file systems to fill.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from tests.jupyter.undo import stress_model as model
from tests.support.processes import eventually, is_running

FAULTS = {None: 10, "kernel": 2, "supervisor": 1, "host": 1, "everything": 1, "full disk": 2}
DISK_BYTES = 48 << 20


class Host:
    def __init__(self, way):
        command = [sys.executable, str(Path(__file__).with_name("stress_host.py")), way]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.family = []
        self.notice = self.hear()["text"]

    def hear(self):
        line = self.process.stdout.readline()
        return json.loads(line) if line.endswith("\n") else None

    def ask(self, do, *cells, on_pause=None):
        """None if the host is killed first."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"do": do, "cells": cells}), file=self.process.stdin, flush=True)
            while (answer := self.hear()) is not None and "paused" in answer:
                on_pause()
                print(file=self.process.stdin, flush=True)
            return answer

    def kill(self, what):
        with contextlib.suppress(psutil.Error, IndexError, ValueError):
            host = psutil.Process(self.process.pid)
            everything = [host, *host.children(recursive=True)]
            victims = {"host": [host], "supervisor": host.children()[:1], "everything": everything}.get(what)
            if (
                victims is None
            ):  # Only a kernel has a pipe as its output, apart from templates and its own children.
                victims = [each for each in everything[2:] if is_kernel(each)]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for each in victims:
                    with contextlib.suppress(psutil.Error):
                        each.send_signal(number)
            self.family = everything if what in ("host", "everything") else []

    def close(self):
        """Wait for all that it started, since a supervisor may still be undoing."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait()
        assert eventually(lambda: not any(is_running(each.pid) for each in self.family)), self.family


def is_kernel(process):
    with contextlib.suppress(psutil.Error, OSError):
        is_python = "python" in process.name() and "_watchdog" not in str(process.cmdline())
        return (
            is_python
            and process.cwd() == os.getcwd()
            and os.readlink(f"/proc/{process.pid}/fd/1") != os.devnull
        )


class Outsider(threading.Thread):
    """Writes files and a database of its own in the working folder, at any moment of a round."""

    def __init__(self, seed, name):
        super().__init__()
        self.chance, self.prefix, self.is_done = random.Random(seed), name, threading.Event()
        self.files, self.rows = {}, []

    def run(self):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect("outsider/own.db")) as db:
            for number in itertools.count():
                if self.is_done.wait(self.chance.uniform(0.002, 0.08)):
                    return
                token, path = f"{self.prefix}-{number}", f"outsider/{self.prefix}-{number}"
                if self.chance.random() < 0.3:
                    with db:
                        db.execute("insert into t values (?)", [token])
                    self.rows.append(token)
                elif model.save(path, token, by_renaming=False):
                    self.files[path] = token


class Stress:
    def __init__(self, way, seed):
        self.way, self.chance, self.counts = way, random.Random(seed), collections.Counter()
        self.kept = Path(os.environ["XDG_STATE_HOME"], "langcode", "undo", "kept")
        model.prepare()
        self.host = Host(way)

    def round(self, number):
        chance = self.chance
        fault = chance.choices(list(FAULTS), list(FAULTS.values()))[0]
        fault = "kernel" if (fault, self.way) == ("supervisor", "scanned") else fault
        kills_host = fault in ("host", "everything")
        do = "preview" if kills_host or fault == "supervisor" else chance.choice(["preview", "restore"])
        shared = chance.choice(model.FILES) if chance.random() < 0.3 else None
        opening = "db = sqlite3.connect('shop.db')" if chance.random() < 0.4 else "db = None"
        setup = f"{model.PRELUDE}\nwith contextlib.suppress(Exception): db.close()\n{opening}"
        if self.host.ask("run", setup).get(
            "text", "error"
        ):  # The last round's kill may have reached this cell.
            self.host.ask("run", setup)
        if chance.random() < 0.3:
            self.host.ask("run", model.operations(chance, 3, f"kept-{number}"))
        cells = [
            model.operations(chance, chance.randint(0, 6), f"cell-{number}"),
            "wait_for_outsider()" if shared and not fault else "pass",
            model.operations(chance, chance.randint(0, 4), f"later-{number}", avoiding=shared),
            "print(json.dumps(look()))",
        ]
        self.story = f"round {number}: {do}, fault {fault}, shared {shared}, {opening}\n" + "\n".join(cells)
        before, saves, by_renaming = model.look(), {}, chance.random() < 0.5

        def save_shared():
            if model.save(shared, f"saved-{number}", by_renaming=by_renaming):
                saves[shared] = f"saved-{number}"

        outsider = Outsider(chance.random(), f"out-{number}")
        with self.suffering(fault, outsider):
            answer = self.host.ask(do, *cells, on_pause=save_shared)
        if kills_host:
            self.host.close()
            if shared:
                save_shared()
            self.host = Host(self.way)
            answer = {"notice": self.host.notice, **(answer or {})}
        self.story += f"\nanswer: {answer}"
        self.check_outside_writes(answer, outsider, saves)
        self.check_report(
            answer,
            before,
            saves,
            is_excused=bool(fault or saves or (self.way == "scanned" and (outsider.ident or shared))),
        )
        self.counts.update([f"fault: {fault}", f"complete: {answer.get('complete')}"])
        if do == "preview" and answer.get("complete") and not fault and not saves and chance.random() < 0.5:
            self.expect(answer["text"], f"The cell failed: {answer['said']}")
            after, answer = json.loads(answer["text"]), self.host.ask("commit")
            self.story += f"\ncommit: {answer}"
            self.check_report(answer, after, {}, is_excused=self.way == "scanned" and bool(outsider.ident))
            self.counts["commits"] += 1
        self.tidy()

    @contextlib.contextmanager
    def suffering(self, fault, outsider):
        killer = threading.Timer(self.chance.expovariate(10), self.host.kill, [fault])
        fillers = [Path(folder, "filler") for folder in ("..", os.environ["XDG_STATE_HOME"])]
        if fault == "full disk":
            filler, spare = self.chance.choice(fillers), self.chance.choice([0, 4, 16, 100, 400]) << 10
            disk = os.statvfs(filler.parent)
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(max(disk.f_bavail * disk.f_frsize - spare, 0)))
        elif fault:
            killer.start()
        if self.chance.random() < 0.6:
            outsider.start()
        try:
            yield
        finally:
            outsider.is_done.set()
            for thread in (outsider, killer):
                if thread.is_alive():
                    thread.join()
            for filler in fillers:
                filler.unlink(missing_ok=True)

    def check_outside_writes(self, answer, outsider, saves):
        told = json.dumps(answer)
        kept = [path for path in self.kept.rglob("*") if path.is_file() and not path.is_symlink()]
        for path, token in (outsider.files | saves).items():
            if not (os.path.isfile(path) and Path(path).read_text() == token):
                copies = [each for each in kept if each.read_bytes() == token.encode()]
                self.expect(copies, f"The outside write to {path} is lost.")
                self.expect(
                    any(str(each) in told for each in copies) or "notice" in answer, f"{path} is not named."
                )
                self.expect(
                    self.way == "scanned" or path in saves, f"{path} was displaced, though no cell wrote it."
                )
                self.counts["outside writes kept aside"] += 1
        with contextlib.closing(sqlite3.connect("outsider/own.db")) as db:
            rows = {token for (token,) in db.execute("select token from t")}
        self.expect(rows.issuperset(outsider.rows), "A commit of the outsider's is lost.")
        self.counts["outside writes"] += len(outsider.files) + len(outsider.rows) + len(saves)

    def check_report(self, answer, expected, saves, *, is_excused):
        with contextlib.closing(
            sqlite3.connect("shop.db")
        ) as db:  # This also rolls a killed transaction back.
            self.expect(
                db.execute("pragma integrity_check").fetchone() == ("ok",), "The database is damaged."
            )
        found = model.look()
        differing = {path for path in found.keys() | expected.keys() if found.get(path) != expected.get(path)}
        differing -= {path for path, token in saves.items() if found.get(path, "").endswith(token)}
        said = f"{ {path: (expected.get(path), found.get(path)) for path in differing} }"
        if answer.get("complete"):
            self.expect(not differing, f"The report is complete, but these differ: {said}")
        elif "complete" in answer:
            self.expect(
                answer["remaining"] or differing <= answer["files_left"].keys(), f"Not all are named: {said}"
            )
            self.expect(is_excused, "The report is incomplete for no reason.")
        elif "notice" in answer or "Files have gone back" in answer["error"]:
            self.expect(
                "were left" in answer.get("notice", "") or not differing, f"These were not put back: {said}"
            )
            self.expect(
                saves or self.way == "scanned" or not differing, f"These were left for no reason: {said}"
            )
        else:
            self.expect(is_excused, "It failed for no reason.")

    def expect(self, condition, message):
        if not condition:
            raise AssertionError(f"{message}\n{self.story}")

    def tidy(self):
        subprocess.run(f"rm -rf {self.kept} outsider/out-* outsider/draft dir/moved .git/*.lock", shell=True)
        Path("shop.duckdb.wal").unlink(missing_ok=True)
        if self.chance.random() < 0.1:
            Path("shop.duckdb").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("way", choices=["watched", "sandboxed", "scanned"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside is None:
        with tempfile.TemporaryDirectory() as scratch:
            # With an odd seed the journal is on a file system of its own, and so cannot keep files by hard links.
            disks = [scratch, *[f"{scratch}/state"] * (options.seed % 2)]
            mounts = [word for disk in disks for word in ("--size", str(DISK_BYTES), "--tmpfs", disk)]
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside", scratch]
            sys.exit(subprocess.run(["bwrap", "--dev-bind", "/", "/", *mounts, *again]).returncode)
    os.environ["XDG_STATE_HOME"] = f"{options.inside}/state"
    for name in ("state", "project"):
        os.makedirs(f"{options.inside}/{name}", exist_ok=True)
    os.chdir(f"{options.inside}/project")
    stress = Stress(options.way, options.seed)
    try:
        for number in range(options.rounds):
            stress.round(number)
    finally:
        stress.host.close()
    print(json.dumps(dict(sorted(stress.counts.items()))))


if __name__ == "__main__":
    main()
