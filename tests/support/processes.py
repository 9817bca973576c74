"""Helpers for tests that start processes, or that check whether processes have ended."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv

import psutil

KERNEL_ENV = os.environ.get("LANGCODE_TEST_ENV")
"""The environment for kernels, or None for the tests' own. `make test-all` sets it."""

START_DESCENDANTS = """
import subprocess, sys
sleeper = [sys.executable, "-Sc", "import time; time.sleep(600)"]
away = dict(start_new_session=True, creationflags=getattr(subprocess, "DETACHED_PROCESS", 0))
away |= dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
children = [subprocess.Popen(sleeper), subprocess.Popen(sleeper, **away)]
print(*(child.pid for child in children))
subprocess.run([sys.executable, "-Sc", f"import subprocess; print(subprocess.Popen({sleeper}, **{away}).pid)"]);
"""
"""A cell that prints the ids of a child, a detached child, and a detached grandchild whose parent has ended."""


def is_running(pid):
    """Whether the process is alive. A zombie counts while it has other threads, since they still hold its files."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    """Poll until the condition is true or the time is up. Use this only where there is no event to wait for."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def pid_of(jupyter):
    return int(jupyter.run_cell("__import__('os').getpid()").text.splitlines()[0])


def run_host(source, **options):
    """Run a program that uses langcode in a process of its own, and return what it printed."""
    program = "from langcode.jupyter import *\n" + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", program],
        capture_output=True,
        text=True,
        timeout=110,
        **options,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def make_environment(folder, with_packages=True):
    """Make a virtual environment that sees the tests' packages but not langcode, and return its site-packages."""
    venv.create(folder, symlinks=os.name != "nt")
    (site,) = folder.rglob("site-packages")
    if with_packages:
        (site / "shared.pth").write_text(sysconfig.get_path("purelib"))
    return site
