"""Large output, and what the additions do for a stock kernel's."""

from tests.jupyter.remote.conftest import waiting_for
from tests.support.processes import eventually

DISPLAY = "display({'text/plain': 'd' * 6_000_000}, raw=True)"


def test_large_output_comes_whole_from_our_server(proxied):
    assert proxied.run_cell(DISPLAY).events[0].content == "d" * 6_000_000
    assert proxied.run_cell("print('p' * 5_000_000)").stdout == "p" * 5_000_000 + "\n"
    assert len(proxied.run_cell("for n in range(4000): display(n)").events) == 4000


def test_output_that_a_stock_server_drops_is_marked_with_the_setting(on_stock):
    assert on_stock.run_cell(DISPLAY).events[0].content == "d" * 6_000_000
    result = on_stock.run_cell("print('p' * 20_000_000)")
    assert (result.status, result.truncated, result.stderr) == ("ok", True, "")
    assert any("limit_rate=False" in event.content for event in result.events)


def test_many_lines_stay_under_a_stock_servers_rate_limit(on_stock):
    code = "import sys\nfor n in range(5000): print(n, flush=True); print(n, file=sys.stderr, flush=True)"
    result = on_stock.run_cell(code)
    assert result.stdout.split() == result.stderr.split() == [*map(str, range(5000))]


def test_a_flood_waits_for_a_client_that_has_fallen_behind(proxied, proxy, tmp_path):
    flood = "print('x' * 1_000_000)\n{}\nfor lines in range(10**9): print('#' * 99_999)"
    with proxied.stream_cell(flood.format(waiting_for(tmp_path / "go"))) as stream:
        assert any("begun" in event.content for event in stream)
        proxy.swallowed.clear()
        proxy.swallows = {"down"}
        (tmp_path / "go").touch()
        assert eventually(lambda: len(proxy.swallowed) > 1_000_000)
        assert not eventually(lambda: len(proxy.swallowed) > 4_000_000, 1)
        proxy.cut()
    assert not stream.result.state_lost


def test_output_keeps_its_order_across_routes(proxied):
    code = """
import multiprocessing, os, subprocess, sys
for n in range(20): print(1); print(2, file=sys.stderr); os.write(1, b'3\\n'); display(4)
subprocess.run(['echo', '5'], stdout=sys.stdout)
child = multiprocessing.get_context('fork').Process(target=print, args=[6]); child.start(); child.join()
"""
    words = proxied.run_cell("import warnings; warnings.simplefilter('ignore')" + code).text.split()
    assert words == [*"1234" * 20, "5", "6"]


def test_code_with_a_lone_surrogate_is_an_error(proxied, on_stock):
    assert proxied.run_cell("'\ud800'").status == "error"
    assert on_stock.run_cell("'\ud800'").error  # A server that speaks JSON drops the request.


def test_the_last_words_before_an_exit_arrive(on_stock):
    result = on_stock.run_cell("import os; print('a'); display('b'); os.system('printf c'); os._exit(1)")
    assert (result.status, result.state_lost) == ("died", True)
    assert result.text.startswith("a\n'b'\nc\n[")
    assert on_stock.run_cell("6 * 7").text == "42"


def test_the_sessions_own_probes_leave_a_seeded_generator_alone(proxied):
    proxied.run_cell("import random, time; random.seed(4); state = random.getstate(); time.sleep(0.7)")
    assert proxied.evaluate("random.getstate() == state")
