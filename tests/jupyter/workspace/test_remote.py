"""What differs on a server: kernels that are someone else's, pools, and servers without binary frames."""

import pytest

from langcode.jupyter import Jupyter, KernelPool
from tests.jupyter.remote.conftest import TOKEN, api, serving
from tests.jupyter.workspace.conftest import run


def test_an_attached_kernel_is_not_patched(server):
    options = {"kernel_id": api(server, "POST", "kernels").json()["id"], "timeout": 60_000}
    state = "sorted(vars(get_ipython())), sorted(vars(get_ipython().kernel)), get_ipython().events.callbacks"
    with (
        Jupyter.remote(server.url, server.token, **options) as ours,
        Jupyter.remote(server.url, server.token, **options) as theirs,
    ):
        run(theirs, "import os; os.makedirs('deeper', exist_ok=True); os.chdir('deeper'); total = 3")
        before = run(theirs, state)
        ours.files.write("attached.txt", "hello")
        ours.set("extra", ours.get("total") + 1)
        assert list(ours.variables()) == ["total", "extra"]
        assert run(theirs, "extra, os.path.getsize('../attached.txt')") == "(4, 5)"
        assert run(theirs, state) == before

        ours.expose(lambda: 42, "answer")
        assert ours.run_cell("answer(), input()", stdin="typed").text == "(42, 'typed')"
        assert ours.run_cell("input()").exception.name == "EOFError"
        assert theirs.run_cell("answer()").exception.name == "RuntimeError"
        assert theirs.run_cell("answer()", stdin="").exception.name == "RuntimeError"


def test_a_pooled_kernel_has_its_own_folder_and_keeps_functions_over_a_restart(server):
    with KernelPool(size=1, url=server.url, token=server.token) as pool, pool.acquire() as jupyter:
        jupyter.files.write("mine", "")
        assert run(jupyter, "import os; os.listdir()") == "['mine']"
        jupyter.expose(lambda: 42, "answer")
        jupyter.restart()
        assert run(jupyter, "answer()") == "42"


@pytest.mark.slow
def test_a_gateway_with_stock_limits_and_json_frames(tmp_path):
    flags = [f"--KernelGatewayApp.auth_token={TOKEN}", "--ZMQChannelsWebsocketConnection.kernel_ws_protocol="]
    content = bytes(range(256)) * 33_000
    with (
        serving(tmp_path, "kernel_gateway", "", *flags) as gateway,
        Jupyter.remote(gateway.url, TOKEN) as jupyter,
    ):
        jupyter.files.write("large", content)
        jupyter.expose(lambda data: data[::-1], "reverse")
        run(jupyter, "import pathlib; back = reverse(pathlib.Path('large').read_bytes())")
        assert jupyter.get("back") == content[::-1]
