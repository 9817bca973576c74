"""Every backend runs the public suite, and the cases here for what only langcode's own sessions offer.

`@pytest.mark.needs(...)` names a capability that one of those depends on.
"""

import sys

import pytest

from langcode.jupyter import Jupyter, JupyterServer, Sandbox
from tests.support.processes import KERNEL_ENV

# local: takes the options of `Jupyter.local`. pids: the host can signal its processes. pipe: output survives
# a crash in the next instruction, and keeps its order across processes. daemons: a descendant is found even
# without its parent, its session and its environment.
CAPABILITIES = {"portable": {"local", "pids"}, "remote": set()}
if sys.platform == "linux":
    CAPABILITIES |= {
        "forked": {"local", "pids", "pipe", "daemons"},
        "restored": {"local", "pids", "pipe", "daemons"},
        "sandboxed": {"local", "pipe"},
        "borrowed": {"pipe"},
        "stock": {"local", "pids", "daemons"},
    }


def pytest_generate_tests(metafunc):
    needed = {capability for mark in metafunc.definition.iter_markers("needs") for capability in mark.args}
    # A stock kernel differs from a portable one, and a restored from a forked one, mainly in how its process is kept.
    slow = dict.fromkeys(["stock", "restored", "borrowed"], () if "pids" in needed else pytest.mark.slow)
    backends = [
        pytest.param(name, marks=slow.get(name, ())) for name, has in CAPABILITIES.items() if needed <= has
    ]
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends, scope="session")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with JupyterServer.launch(cwd=tmp_path_factory.mktemp("server")) as launched:
        yield launched


@pytest.fixture(scope="session")
def open_session(backend, request, tmp_path_factory, portable_options):
    def open_session(**options):
        if backend == "borrowed":
            options["kernel_name"] = "langcode"
        if backend in ("remote", "borrowed"):
            server = request.getfixturevalue("server")
            return Jupyter.remote(server.url, server.token, **options)
        options.setdefault("cwd", tmp_path_factory.mktemp("work"))
        if backend == "portable":
            options["environ"] = options.get("environ", {}) | portable_options.get("environ", {})
        if backend == "sandboxed":
            request.getfixturevalue("bubblewrap")
            options["sandbox"] = Sandbox()
        if backend == "stock":
            request.getfixturevalue("kernelspecs")
            options["kernel_name"] = "stock"
        session = Jupyter.local(KERNEL_ENV, **options)
        assert (type(session._session.backend).__name__ == "PortableBackend") == (backend == "portable")
        if backend == "restored":
            with session.checkpoint() as point:
                session.restore(point)
        return session

    return open_session


@pytest.fixture
def connect(backend, open_session, request):
    if backend == "portable":
        request.getfixturevalue("without_linux")
    return open_session


@pytest.fixture(scope="session")
def shared_sessions(open_session):
    sessions = []
    yield sessions
    for session in sessions:
        session.close()


@pytest.fixture
def jupyter(connect, shared_sessions, backend):
    """A session that earlier cases have used, as an agent's would be."""
    if not shared_sessions:
        shared_sessions.append(connect())
    (session,) = shared_sessions
    session.run_cell("import asyncio, os, subprocess, sys, time")
    if backend == "restored":
        with session.checkpoint() as point:
            session.restore(point)
    return session
