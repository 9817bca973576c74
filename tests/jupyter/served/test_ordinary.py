"""The langcode kernel does what a stock one does, with a forked inner kernel and with a stock one."""

import sys

import pytest

from tests.support.notebook_client import SECONDS, NotebookClient

KINDS = ["forked", "portable"] if sys.platform == "linux" else ["portable"]
SWALLOWS = """
import time
kept.append(2)
open("half.txt", "w").close()
print("looping")
while True:
    try:
        time.sleep(1)
    except KeyboardInterrupt:
        pass
"""


@pytest.fixture(scope="module", params=KINDS)
def kernel(request, tmp_path_factory):
    profile = tmp_path_factory.mktemp("ipython") / "profile_default"
    (profile / "startup").mkdir(parents=True)
    (profile / "startup" / "first.py").write_text("import os; started_in = os.getcwd()")
    (profile / "ipython_config.py").write_text("c.PlainTextFormatter.float_precision = '%.2f'")
    (profile / "ipython_kernel_config.py").write_text("c.InteractiveShellApp.extensions = ['greeting']")
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "greeting.py").write_text(
        "def load_ipython_extension(shell): shell.push({'greeting': 'hello'})"
    )
    portable = request.param == "portable"
    with NotebookClient(folder, portable=portable, IPYTHONDIR=str(profile.parent), TOKEN="mine") as client:
        yield client


def test_the_users_profile_and_environment_apply(kernel):
    assert kernel.value("started_in == os.getcwd(), greeting, 1 / 3") == "(True, 'hello', 0.33)"
    assert (
        kernel.value("os.environ['TOKEN'], type(get_ipython()).__name__") == "('mine', 'ZMQInteractiveShell')"
    )


def test_it_announces_only_what_works(kernel):
    info = kernel.finish(kernel.client.kernel_info()).reply
    assert (info["implementation"], info["debugger"], info["supported_features"]) == ("langcode", False, [])
    assert info["language_info"]["version"] == sys.version.split()[0]


def test_an_error_has_ipythons_traceback_and_skips_the_waiting_cells(kernel):
    failing = kernel.client.execute("print(input())\n1 / 0")
    kernel.client.get_stdin_msg(timeout=SECONDS)
    skipped = kernel.client.execute("print('never')")
    kernel.client.control_channel.send(kernel.client.session.msg("kernel_info_request"))
    kernel.client.get_control_msg(timeout=SECONDS)
    kernel.client.input("typed")
    ran = kernel.finish(failing)
    assert ran.text.startswith("typed\n") and "----> 2 1 / 0" in ran.text
    assert ran.reply["ename"] == "ZeroDivisionError"
    assert kernel.finish(skipped).reply["status"] == "aborted"


def test_completion_and_help_know_the_variables_and_the_commands(kernel):
    kernel.run("def area(radius):\n    'The area of a circle.'")
    assert "%undo" in kernel.finish(kernel.client.complete("%und")).reply["matches"]
    assert "area of a circle" in kernel.finish(kernel.client.inspect("area")).reply["data"]["text/plain"]
    assert "Take back" in kernel.run("%undo?").reply["payload"][0]["data"]["text/plain"]
    assert "only at the start of a cell" in kernel.run("x = 1\n%undo").text


def test_pdb_works_and_windows_are_refused(kernel):
    request = kernel.client.execute("breakpoint()")
    for line in ("p 6 * 7", "continue"):
        kernel.client.get_stdin_msg(timeout=SECONDS)
        kernel.client.input(line)
    assert "42" in kernel.finish(request).text
    if not kernel.is_portable:
        assert "cannot run tk's windows" in kernel.run("get_ipython().enable_gui('tk')").text


def test_cells_run_in_an_event_loop_and_keep_their_context(kernel):
    kernel.run("import asyncio, decimal; decimal.setcontext(decimal.Context(prec=3))")
    kernel.run("task = asyncio.create_task(asyncio.sleep(0, 'done'))")
    assert kernel.value("await task") == "'done'"
    assert kernel.value("decimal.Decimal(1) / 3") == "Decimal('0.333')"


def test_a_thread_prints_and_updates_a_display_after_its_cell(kernel):
    code = """
import os, threading, time
handle = display("first", display_id=True)
def later():
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("from the thread")
    handle.update("second")
thread = threading.Thread(target=later)
thread.start()
"""
    request = kernel.client.execute(code)
    shown = kernel.finish(request).of("display_data")[0]
    (kernel.folder / "go").touch()
    assert kernel.until_printed("from the thread")["parent_header"]["msg_id"] == request
    update = kernel.until(lambda message: message["msg_type"] == "update_display_data")["content"]
    assert (update["transient"], update["data"]) == (shown["transient"], {"text/plain": "'second'"})
    kernel.run("thread.join(); del thread")


@pytest.mark.parametrize("waiting", ["time.sleep(60)", "await asyncio.sleep(60)", "input()"])
def test_stop_interrupts_and_keeps_what_the_cell_did(kernel, waiting):
    request = kernel.client.execute(
        f"import asyncio, time\nprogress = {waiting!r}\nprint('waiting')\n{waiting}"
    )
    kernel.until_printed("waiting")
    if waiting == "input()":
        kernel.client.get_stdin_msg(timeout=SECONDS)
    kernel.press_stop()
    ran = kernel.finish(request)
    assert ran.reply["ename"] in ("KeyboardInterrupt", "CancelledError") and "_kernel" not in ran.text
    assert kernel.value("progress") == repr(waiting)


def test_widgets_are_live_in_both_directions(kernel):
    code = """
import ipywidgets
picture, out = ipywidgets.Image(value=b"\\x00\\xff"), ipywidgets.Output()
picture.observe(out.capture()(lambda change: print(bytes(change.new))), "value")
"""
    opened = [m for m in kernel.run(code).messages if m["msg_type"] == "comm_open"]
    picture = next(m for m in opened if m["content"]["data"]["state"]["_model_name"] == "ImageModel")
    assert picture["metadata"]["version"].startswith("2.") and bytes(picture["buffers"][0]) == b"\x00\xff"
    update = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    event = kernel.send("comm_msg", {"comm_id": picture["content"]["comm_id"], "data": update}, [b"\x01"])
    contents = [message["content"] for message in kernel.until_idle(event)]
    captured = next(
        n for n, each in enumerate(contents) if each.get("data", {}).get("state") == {"msg_id": event}
    )
    assert contents[captured + 1] == {"name": "stdout", "text": "b'\\x01'\n"}
    kernel.run("ipywidgets.Widget.close_all(); del picture, out")


def test_a_crash_is_a_failed_cell(kernel):
    before = kernel.run("kept = [1]").reply["execution_count"]
    ran = kernel.run("kept.append(2); open('half.txt', 'w').close(); print('last words'); os.abort()")
    assert not ran.ok and "abort" in ran.text.lower() and "before this cell" in ran.text
    assert ran.text.startswith("last words") or kernel.is_portable  # ZeroMQ may not have sent them yet.
    assert kernel.value("kept") == "[1]" and not (kernel.folder / "half.txt").exists()
    ran = kernel.run(f"In[{before + 1}][:11]")
    assert (ran.text, ran.reply["execution_count"]) == ("'kept.append'", before + 3)


@pytest.mark.parametrize("presses", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_a_cell_that_ignores_stop_is_ended_and_undone(kernel, presses):
    kernel.run("kept = [1]")
    request = kernel.client.execute(SWALLOWS)
    kernel.until_printed("looping")
    kernel.press_stop()
    kernel.until_printed("Press stop again")
    if presses == 2:
        kernel.press_stop()
    assert "did not end when it was stopped" in kernel.finish(request).text
    assert kernel.value("kept") == "[1]" and not (kernel.folder / "half.txt").exists()
