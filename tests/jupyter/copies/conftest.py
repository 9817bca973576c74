import contextlib

import pytest

from langcode._support.loops import core
from langcode.jupyter import Jupyter
from langcode.jupyter._checkpoints.copied import Copies
from tests.jupyter.workspace.conftest import anywhere, run, server, shared  # noqa: F401
from tests.support.processes import KERNEL_ENV


def with_kernels(jupyter, work):
    """Run an async function of the session's `Kernels`, in its turn."""
    return jupyter._run(lambda session: work(session.kernels))


class Copier:
    """Takes and restores copies even where a session would choose a fork."""

    def __init__(self):
        self.copies = Copies()

    def take(self, jupyter, **options):
        return with_kernels(jupyter, lambda session: self.copies.take(session, **options))

    def report(self, jupyter, copy, put_files_back=lambda open_files: None, others=()):
        put_files_back(with_kernels(jupyter, copy.prepare_restore))
        return with_kernels(jupyter, lambda session: copy.restore(session, others))

    def restore(self, jupyter, copy):
        """Returns what is missing."""
        return self.report(jupyter, copy).missing

    def release(self, copy):
        core.run(copy.close)


@pytest.fixture
def copier():
    made = Copier()
    yield made
    core.run(made.copies.close)


@pytest.fixture(scope="session")
def two_sessions(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Jupyter.local(KERNEL_ENV, 60_000, cwd=tmp_path_factory.mktemp("work")))
            for _ in range(2)
        ]


@pytest.fixture
def first(two_sessions):
    """A local session with no variables. It is shared, so that libraries are imported once."""
    run(two_sessions[0], "%reset -f")
    return two_sessions[0]


@pytest.fixture
def second(two_sessions):
    run(two_sessions[1], "%reset -f")
    return two_sessions[1]
