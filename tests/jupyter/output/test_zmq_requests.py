"""Requests that reach langcode's own kernel over ZeroMQ, and not over its link."""

import sys

import pytest
from jupyter_client import BlockingKernelClient
from jupyter_client.session import Session

from langcode._support.loops import core

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems run a stock ipykernel")


def test_a_bad_request_is_ignored_and_a_reply_can_hold_a_lone_surrogate(jupyter):
    jupyter.run_cell("runs = 0")
    kernel = jupyter._session.kernels.current
    assert core.run(kernel.listen)
    client = BlockingKernelClient(connection_file=kernel.channels.file)
    client.load_connection_file()
    client.start_channels(iopub=False, stdin=False, hb=False, control=False)
    try:
        socket = client.shell_channel.socket
        Session(key=b"another key").send(socket, "execute_request", {"code": "runs += 1"})
        socket.send_multipart([b"<IDS|MSG>"])
        socket.send_multipart([b"not a message"])
        code = "get_ipython().set_next_input(chr(0xD800))"
        reply = client.execute(code, reply=True, timeout=30)["content"]
    finally:
        client.stop_channels()
    assert (reply["status"], reply["payload"][0]["text"]) == ("ok", "\ud800")
    assert jupyter.evaluate("runs") == 0
