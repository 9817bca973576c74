"""Connections that break, and kernels that go."""

import threading
import time

import pytest

from langcode.errors import CellTimeoutError
from langcode.jupyter import Jupyter, Limits
from langcode.jupyter._backends.remote import server_kernel
from tests.jupyter.remote.conftest import api, exists, id_of, waiting_for
from tests.support.processes import eventually


@pytest.fixture
def jupyter(proxied, proxy):
    proxy.is_down = False
    assert proxied.run_cell("runs = 0").status == "ok"
    yield proxied
    proxy.is_down = False
    after = proxied.run_cell("runs <= 1")
    assert (after.text, after.state_lost) == ("True", False)


def cut_and_keep_down(proxy, jupyter):
    proxy.cut(stay_down=True)
    assert eventually(lambda: jupyter._session.kernels.current._socket.broken_at)


@pytest.mark.slow
def test_an_idle_session_answers_pings(on_stock):
    on_stock.run_cell("kept = 42")
    connection = on_stock._session.kernels.current._socket._connection
    time.sleep(2.5)  # Past the server's ping timeout.
    assert on_stock.run_cell("kept").text == "42"
    assert on_stock._session.kernels.current._socket._connection is connection


def test_a_request_that_stays_unread_brings_a_fresh_connection(jupyter, proxy):
    handshakes = proxy.heard.count(b"/channels?")
    proxy.swallows = {"up"}
    stream = jupyter.stream_cell("runs += 1")
    assert eventually(lambda: proxy.heard.count(b"/channels?") > handshakes)
    proxy.cut()
    list(stream)


def test_a_cell_waits_out_a_break_between_cells(jupyter, proxy):
    cut_and_keep_down(proxy, jupyter)
    stream = jupyter.stream_cell("runs += 1; runs")
    proxy.is_down = False
    list(stream)
    assert (stream.result.status, stream.result.text, stream.result.truncated) == ("ok", "1", False)


def test_output_from_during_a_break_is_recovered(jupyter, proxy, server, tmp_path):
    stream = jupyter.stream_cell(f"runs += 1\n{waiting_for(tmp_path / 'go')}\nprint('meanwhile')")
    next(stream)
    cut_and_keep_down(proxy, jupyter)

    def described():
        return api(server, "GET", f"kernels/{id_of(jupyter)}").json()

    assert eventually(lambda: described()["connections"] == 0)
    (tmp_path / "go").touch()
    assert eventually(lambda: described()["execution_state"] == "idle")
    proxy.is_down = False
    list(stream)
    assert (stream.result.status, stream.result.stdout) == ("ok", "begun\nmeanwhile\n")
    assert "connection to the server broke" in stream.result.text


@pytest.mark.parametrize(("direction", "last", "runs"), [("up", b"", "0"), ("down", b"execute_reply", "1")])
def test_a_lost_request_or_reply_is_unknown_and_never_sent_again(jupyter, proxy, direction, last, runs):
    proxy.swallowed.clear()
    proxy.swallows = {direction}
    stream = jupyter.stream_cell("runs += 1")
    assert eventually(lambda: proxy.swallowed and last in proxy.swallowed)
    proxy.cut()
    list(stream)
    assert (stream.result.status, stream.result.error, stream.result.state_lost) == ("unknown", True, False)
    assert jupyter.run_cell("runs").text == runs


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_call_of_a_host_function_survives_a_break(jupyter, proxy, direction):
    calls = []

    def step(number: int) -> int:
        calls.append(number)
        if number == 1:
            proxy.swallowed.clear()
            proxy.swallows = {direction}  # This answer is lost, or the next call.
        return number

    jupyter.expose(step)
    stream = jupyter.stream_cell("print(step(1) + step(2))")
    lost = b"input_request" if direction == "down" else b""
    assert eventually(lambda: calls and proxy.swallowed and lost in proxy.swallowed)
    proxy.cut()
    list(stream)
    assert (stream.result.stdout, calls) == ("3\n", [1, 2])


def test_a_long_outage_ends_the_cell_unsent(jupyter, proxy, monkeypatch):
    monkeypatch.setattr(server_kernel, "_OUTAGE_SECONDS", 0.3)
    monkeypatch.setattr(server_kernel, "_UNREACHED_SECONDS", 0.3)
    cut_and_keep_down(proxy, jupyter)
    result = jupyter.run_cell("runs += 2")
    monkeypatch.undo()
    assert result.status == "unknown"
    assert "was not sent" in result.text


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_stop_during_an_outage_keeps_the_kernel(jupyter, proxy, tmp_path, has_begun):
    if has_begun:
        stream = jupyter.stream_cell(waiting_for(tmp_path / "go"))
        next(stream)
        cut_and_keep_down(proxy, jupyter)
        stream.stop()
        list(stream)
        assert "may still be running" in stream.result.text
        (tmp_path / "go").touch()
    else:
        cut_and_keep_down(proxy, jupyter)
        with pytest.raises(CellTimeoutError) as caught:
            jupyter.run_cell("runs += 2", timeout=100)
        assert "was not sent" in caught.value.result.text


def test_a_restart_during_a_break_is_noticed(proxied, proxy, server):
    proxied.run_cell("old = 1")
    cut_and_keep_down(proxy, proxied)
    api(server, "POST", f"kernels/{id_of(proxied)}/restart")
    proxy.is_down = False
    assert proxied.run_cell("pass").state_lost
    assert proxied.run_cell("'old' in dir()").text == "False"


def test_a_cell_that_never_left_runs_in_the_kernel_that_replaces_a_deleted_one(proxied, proxy, server):
    proxied.run_cell("old = 1")
    cut_and_keep_down(proxy, proxied)
    stream = proxied.stream_cell("print('old' in dir())")
    api(server, "DELETE", f"kernels/{id_of(proxied)}")
    proxy.is_down = False
    list(stream)
    assert (stream.result.status, stream.result.stdout, stream.result.state_lost) == ("ok", "False\n", True)


def test_a_deleted_kernel_is_replaced_whether_idle_or_busy(proxied, server):
    proxied.run_cell("old = 1")
    api(server, "DELETE", f"kernels/{id_of(proxied)}")
    assert proxied.run_cell("pass").state_lost
    deaf = "import ctypes, signal; signal.signal(2, signal.SIG_IGN); print('begun'); ctypes.PyDLL(None).sleep(600)"
    stream = proxied.stream_cell(deaf)
    next(stream)
    deleting = threading.Thread(target=api, args=(server, "DELETE", f"kernels/{id_of(proxied)}"))
    deleting.start()
    list(stream)
    deleting.join()
    assert (stream.result.status, stream.result.state_lost) == ("died", True)
    assert "shut down on the server" in stream.result.text
    assert proxied.run_cell("6 * 7").text == "42"


def test_a_crashed_kernel_is_not_left_on_the_server(proxied, server):
    proxied.run_cell("import os")
    crashed = id_of(proxied)
    assert proxied.run_cell("os._exit(1)").status == "died"
    assert eventually(lambda: not exists(server, crashed))


def test_a_message_over_the_servers_limit_names_the_setting(stock, on_stock):
    with Jupyter.remote(
        stock.url, stock.token, kernel_id=id_of(on_stock), limits=Limits(code_bytes=20 << 20)
    ) as jupyter:
        assert "websocket_max_message_size" in jupyter.run_cell("#" * (11 << 20)).text
        assert jupyter.run_cell("6 * 7").text == "42"
