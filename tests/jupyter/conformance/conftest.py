"""One suite for every backend. `@pytest.mark.needs(...)` names a capability that a case depends on."""

import contextlib

import pytest

from langcode import jupyter as executor
from langcode.jupyter import Jupyter, Sandbox
from tests.support.processes import KERNEL_ENV

# local: takes the options of `Jupyter.local`. pids: the host can signal its processes. pipe: output survives
# a crash in the next instruction, and keeps its order across processes.
CAPABILITIES = {
    "forked": {"local", "pids", "pipe"},
    "restored": {"local", "pids", "pipe"},
    "sandboxed": {"local", "pipe"},
    "stock": {"local", "pids"},
    "remote": set(),
}


def pytest_generate_tests(metafunc):
    needed = {capability for mark in metafunc.definition.iter_markers("needs") for capability in mark.args}
    metafunc.parametrize(
        "backend", [name for name, has in CAPABILITIES.items() if needed <= has], scope="session"
    )


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("server")), executor.JupyterServer.launch() as launched:
        yield launched


@pytest.fixture(scope="session")
def connect(backend, request, tmp_path_factory):
    def connect(**options):
        if backend == "remote":
            server = request.getfixturevalue("server")
            return Jupyter.remote(server.url, server.token, **options)
        options.setdefault("cwd", tmp_path_factory.mktemp("work"))
        if backend == "sandboxed":
            request.getfixturevalue("bubblewrap")
            options["sandbox"] = Sandbox()
        if backend == "stock":
            request.getfixturevalue("kernelspecs")
            options["kernel_name"] = "stock"
        session = Jupyter.local(KERNEL_ENV, **options)
        if backend == "restored":
            with session.checkpoint() as point:
                session.restore(point)
        return session

    return connect


@pytest.fixture(scope="session")
def shared_session(connect):
    with connect() as session:
        yield session


@pytest.fixture
def jupyter(shared_session, backend):
    """A session that earlier cases have used, as an agent's would be."""
    shared_session.run_cell("import asyncio, os, subprocess, sys, time")
    if backend == "restored":
        with shared_session.checkpoint() as point:
            shared_session.restore(point)
    return shared_session
