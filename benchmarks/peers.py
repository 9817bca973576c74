"""The jobs of `kernel.py` that Monty and Sandlock can do. Each method returns the seconds of one run."""

import subprocess
import sys
import time
from pathlib import Path

import pydantic_monty
import sandlock
from table import timed


class Monty:
    """An interpreter for a subset of Python, in a pool of worker processes. Every session of it is confined."""

    def __init__(self, stack):
        self.pool = stack.enter_context(pydantic_monty.Monty())
        self.session = stack.enter_context(stack.enter_context(pydantic_monty.Monty()).checkout())

    def start(self, folder=None):
        start = time.perf_counter()
        mounts = (
            [pydantic_monty.MountDir(host_path=folder, virtual_path="/work", mode="read-write")]
            if folder
            else []
        )
        with self.pool.checkout() as session:
            assert session.feed_run("1+1", mount=mounts) == 2
            return time.perf_counter() - start

    def cell(self, code):
        return timed(self.session.feed_run, code)

    def recoverable_cell(self, code):
        """A dump is what a new session would be loaded from after a crash."""
        return self.cell(code) + timed(self.session.dump)

    def command(self):
        command = [Path(sys.executable).with_name("monty"), "-c", "print(1)"]
        return timed(lambda: subprocess.run(command, capture_output=True, check=True))


class Sandlock:
    """Confines one command at a time, with Landlock and seccomp. The command here is a new Python."""

    def start(self, folder=None, code="1+1"):
        start = time.perf_counter()
        readable = ["/usr", "/lib", "/lib64", "/etc", "/dev", sys.prefix, sys.base_prefix]
        sandbox = sandlock.Sandbox(fs_readable=readable, fs_writable=[folder] if folder else [], cwd=folder)
        result = sandbox.run([sys.executable, "-c", code])
        assert result.success, result.stderr
        return time.perf_counter() - start
