import contextlib
import sys

import pytest

from langcode.jupyter import Jupyter, JupyterServer, Sandbox
from tests.jupyter.undo.support import NO_FORK, run
from tests.support.processes import KERNEL_ENV


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project"
    (folder / "sub" / "empty").mkdir(parents=True)
    (folder / "keep.txt").write_bytes(b"one\ntwo\n")
    (folder / "sub" / "data.bin").write_bytes(b"\0\1")
    if sys.platform != "win32":
        (folder / "link").symlink_to("keep.txt")
    return folder


@pytest.fixture
def open_session(request, folder):
    """Opens a session in `folder`. The first three ways are watched, and the last two scan."""

    def open_(way, **options):
        if sys.platform != "linux" and way not in ("scanned", "remote"):
            pytest.skip("Only Linux tells of writes.")
        options.setdefault("track_files", True)
        if way == "remote":
            server = stack.enter_context(JupyterServer.launch(cwd=folder))
            return stack.enter_context(Jupyter.remote(server.url, server.token, **options))
        if way == "scanned":
            request.getfixturevalue("without_linux")
        if way == "sandboxed":
            request.getfixturevalue("bubblewrap")
            options.setdefault("sandbox", Sandbox())
        session = stack.enter_context(Jupyter.local(KERNEL_ENV, cwd=folder, **options))
        if way == "copied":
            run(session, NO_FORK)
        return session

    with contextlib.ExitStack() as stack:
        yield open_


@pytest.fixture
def jupyter(open_session):
    return open_session("exact")


@pytest.fixture
def scanned(open_session):
    return open_session("scanned")


@pytest.fixture(params=["exact", "copied", "sandboxed"])
def watched(request, open_session):
    return open_session(request.param)


@pytest.fixture(params=["exact", "scanned"])
def both_ways(request, open_session):
    return open_session(request.param)


@pytest.fixture(params=["exact", "copied", "sandboxed", "scanned", "remote"])
def anywhere(request, open_session):
    return open_session(request.param)
