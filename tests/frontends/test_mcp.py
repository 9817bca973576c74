import contextlib
import json
import signal
import socket
import subprocess
import sys
from datetime import timedelta

import anyio
import httpx2
import psutil
import pytest
import uvicorn
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from langcode.errors import DataError, UsageError
from langcode.frontends._cli.servers import listen
from langcode.frontends._mcp.http import HttpApp
from langcode.frontends._mcp.server import KernelSource, read_servers
from langcode.jupyter import JupyterServer, KernelPool
from tests.frontends import shop
from tests.frontends.serving import PIXEL, SHOW_PIXEL, needs_sandbox
from tests.support.processes import eventually, is_running, make_environment

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@contextlib.asynccontextmanager
async def launched(*flags, mode="auto", **options):
    arguments = ["-m", "langcode", "mcp", *map(str, flags)]
    async with Client(
        StdioServerParameters(command=sys.executable, args=arguments, **options), mode=mode
    ) as client:
        yield client


@pytest.fixture(scope="module")
async def client():
    async with launched() as client:
        yield client


async def call(client, tool, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def test_the_tools_describe_themselves(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert " ".join(tools) == (
        "run_code wait stop preview commit restart checkpoint restore variables list_files read_file write_file"
    )
    assert list(tools["run_code"].input_schema["properties"]) == ["code"]
    assert len({tool.description for tool in tools.values()}) == len(tools)
    assert [name for name in tools if tools[name].annotations.read_only_hint] == [
        "wait",
        "variables",
        "list_files",
        "read_file",
    ]


async def test_text_images_and_errors(client):
    result = await client.call_tool("run_code", {"code": f"import os; os.write(1, b'raw\\n')\n{SHOW_PIXEL}"})
    text, image = result.content
    assert "raw" in text.text
    assert (image.data, image.mime_type) == (PIXEL, "image/png")
    assert "no output" in await call(client, "run_code", code="x = 1")
    assert "ZeroDivisionError" in await call(client, "run_code", code="x / 0", fails=True)
    assert "as they were before" in await call(client, "run_code", code="x = 2; os._exit(1)", fails=True)
    assert await call(client, "run_code", code="x") == "1"


async def test_progress_and_then_cancellation(client):
    code = "import time\nkept = 7\nprint('10%\\r50%', end='', flush=True)\ntime.sleep(600)"
    with anyio.CancelScope() as scope:

        async def on_progress(seconds, total, message):
            if message == "50%":
                scope.cancel()

        await client.call_tool("run_code", {"code": code}, progress_callback=on_progress)
    assert scope.cancelled_caught
    with anyio.fail_after(30):
        assert await call(client, "run_code", code="kept") == "7"


async def test_checkpoint_restart_restore_and_variables(client):
    await call(client, "restart")
    await call(client, "run_code", code="total = 3")
    assert await call(client, "checkpoint") == "Saved checkpoint 1."
    await call(client, "restart")
    assert await call(client, "variables") == "No variables."
    await call(client, "restore", checkpoint=1)
    assert await call(client, "variables") == "total (int): 3"
    assert "Those kept: 1." in await call(client, "restore", checkpoint=9, fails=True)
    for _ in range(32):
        said = await call(client, "checkpoint")
    assert "Checkpoint 1 is gone" in said


async def test_files(client):
    await call(client, "write_file", path="data/a.json", text='{"é": 1}')
    code = (
        f"import base64; open('p', 'wb').write(base64.b64decode('{PIXEL}')); open('b', 'wb').write(b'\\xff')"
    )
    await call(client, "run_code", code=code)
    assert await call(client, "list_files", folder="data") == "data/a.json (9 bytes)"
    assert await call(client, "read_file", path="data/a.json") == '{"é": 1}'
    assert (await client.call_tool("read_file", {"path": "p"})).content[0].data == PIXEL
    assert "run_code" in await call(client, "read_file", path="b")
    assert "missing.txt" in await call(client, "read_file", path="missing.txt", fails=True)


async def test_no_text_from_a_kernel_ends_the_server(client):
    await call(client, "run_code", code="import os; os.mkdir('odd'); open(b'odd/caf\\xe9.txt', 'w').close()")
    assert await call(client, "list_files", folder="odd") == "odd/caf\\udce9.txt (0 bytes)"
    await call(client, "run_code", code="globals()['caf\\udce9'] = '\\ud800'")
    await call(client, "variables")


async def test_restart_does_not_wait_behind_queued_cells(client):
    async def endless():
        await call(client, "run_code", code="while True: pass", fails=True)

    async with anyio.create_task_group() as group:
        begun = anyio.Event()

        async def on_progress(*_):
            begun.set()

        code = {"code": "print('begun', flush=True)\nwhile True: pass"}
        group.start_soon(lambda: client.call_tool("run_code", code, progress_callback=on_progress))
        group.start_soon(endless)
        await begun.wait()
        with anyio.fail_after(30):
            assert await call(client, "restart") == "The kernel was restarted."


async def test_a_checkpoint_covers_what_cells_write_to_files(client):
    await call(client, "write_file", path="price", text="100")
    number = int((await call(client, "checkpoint")).split()[2].rstrip("."))
    await call(client, "run_code", code="print(200, file=open('price', 'w'))")
    assert "Variables and files are as they were" in await call(client, "restore", checkpoint=number)
    assert await call(client, "read_file", path="price") == "100"


async def test_a_preview_is_forced_only_through_a_tool_that_the_operator_allows(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = f"import socket; socket.create_connection({listener.getsockname()}).close()"
        assert "run_code" in await call(client, "preview", code=code, force=True, fails=True)
        assert "Unknown tool" in await call(client, "force_preview", code=code, fails=True)
        with pytest.raises(BlockingIOError):
            listener.accept()
        async with launched("--allow-force") as forcing:
            said = await call(forcing, "force_preview", code=code, fails=True)
        listener.accept()[0].close()
    assert "NOT fully undone" in said and "127.0.0.1" in said and "now undone" not in said


async def test_preview_and_commit(client):
    await call(client, "run_code", code="rows = [1, 2, 3]")
    said = await call(client, "preview", code="rows.clear(); open('gone.txt', 'w').close()")
    assert "~ rows" in said and "+ gone.txt" in said
    assert "gone.txt" not in await call(client, "list_files")
    assert await call(client, "commit") == "Committed the preview."
    assert await call(client, "run_code", code="import os; rows, os.path.exists('gone.txt')") == "([], True)"
    assert "committed already" in await call(client, "commit", fails=True)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    config = tmp_path_factory.mktemp("mcp") / "servers.json"
    entry = {"command": sys.executable, "args": [shop.__file__], "env": {"SHOP_KEY": "k3y"}}
    config.write_text(json.dumps({"mcpServers": {"my-shop": entry}}), "utf-8-sig")
    flags = ["--http", "--port", "0", "--wait", "500ms", "--max-clients", "2", "--expose-config", config]
    with subprocess.Popen(
        [sys.executable, "-m", "langcode", "mcp", *flags], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip(), process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@contextlib.asynccontextmanager
async def connected(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def finish(client, code):
    said = await call(client, "run_code", code=code)
    while said.startswith("[Cell "):
        said = await call(client, "wait")
    return said


async def test_http_needs_the_token_and_gives_each_client_a_kernel(address):
    url, token = address
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx2.post(url, headers=headers, json={}).status_code == 401
    async with connected(url, token) as first, connected(url, token) as third:
        assert "def my_shop.stock(item: str" in (await first.list_tools()).tools[0].description
        pid = int(await finish(first, "import os; mine = my_shop.whoami()[1]; os.getpid()"))
        async with connected(f"{url}?client=b", token) as second:
            assert second.protocol_version != first.protocol_version
            assert await finish(second, "kept = 5; 'mine' in dir()") == "False"
        assert "All 2 kernels" in await call(third, "variables", fails=True)
        assert await finish(first, "mine") == "'k3y'"
    assert eventually(lambda: not is_running(pid))
    async with connected(f"{url}?client=b", token) as again:
        assert await finish(again, "kept") == "5"


async def test_a_cell_outlasts_its_call(address, tmp_path):
    url, token = address
    async with connected(f"{url}?client=b", token) as client:
        code = (
            f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): print('tick'); time.sleep(0.05)\n42"
        )
        said = await call(client, "run_code", code=code)
        while "tick" not in said:
            said = await call(client, "wait")
        assert "is still running" in said
        assert "Call wait or stop" in await call(client, "variables", fails=True)
        (tmp_path / "go").touch()
        while said.startswith("[Cell "):
            said = await call(client, "wait")
        assert said.endswith("42")
        assert "still running" in await call(client, "run_code", code="time.sleep(600)")
        assert "waiting behind" in await call(client, "run_code", code="never = 1")
        assert "stopped" in await call(client, "stop")
        assert "still running" in await call(client, "preview", code="never = 1; time.sleep(600)")
        assert "stopped" in await call(client, "stop")
        assert await finish(client, "'never' in dir(), 'time' in dir()") == "(False, True)"


def test_servers_to_expose_are_commands_or_urls(tmp_path):
    assert read_servers(["shop=python 'my shop.py'", "crm-2=http://127.0.0.1:1/mcp?a=b"], None) == {
        "shop": {"server": ["python", "my shop.py"]},
        "crm_2": {"server": "http://127.0.0.1:1/mcp?a=b"},
    }
    for flag in ("python shop.py", "shop=", "shop='", "http://127.0.0.1:1/mcp?a=b"):
        with pytest.raises(UsageError, match="NAME=COMMAND"):
            read_servers([flag], None)
    (config := tmp_path / "servers.json").write_text('{"mcpServers": {"shop": {}}}')
    with pytest.raises(DataError, match="must be JSON like"):
        read_servers([], config)


async def test_an_idle_kernel_is_closed_and_its_client_is_told():
    with KernelPool(size=0) as pool:
        minute = timedelta(minutes=1)
        app = HttpApp(KernelSource(pool, {}, minute, minute), {}, "t", 1, timedelta(milliseconds=100))
        listener, url = listen("127.0.0.1", 0)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve, [listener])
            async with connected(f"{url}mcp?client=a", "t") as client:
                pid = int(await finish(client, "import os; os.getpid()"))
                assert await anyio.to_thread.run_sync(eventually, lambda: not is_running(pid))
                assert "closed after 100 ms" in await call(client, "variables", fails=True)
                assert await call(client, "variables") == "No variables."
            server.should_exit = True


@pytest.mark.slow
async def test_env_cwd_and_timeout_with_an_older_client(tmp_path):
    make_environment(tmp_path / "env")
    async with launched(
        "--env", tmp_path / "env", "--cwd", tmp_path, "--timeout", "1s", mode="legacy"
    ) as client:
        said = await call(
            client, "run_code", code="import os, sys; print(os.getpid(), os.getcwd(), sys.prefix)"
        )
        pid, *places = said.split()
        assert places == [str(tmp_path), str(tmp_path / "env")]
        said = await call(client, "run_code", code="print('so far')\nwhile True: pass", fails=True)
        assert "so far" in said
        assert "timed out after 1 s" in said
    assert eventually(lambda: not is_running(int(pid)))


@needs_sandbox
async def test_sandbox(tmp_path):
    (outside := tmp_path / "outside.txt").touch()
    async with launched("--sandbox") as client:
        assert await call(client, "run_code", code=f"import os; os.path.exists('{outside}')") == "False"


@pytest.mark.slow
async def test_url_and_ctrl_c():
    with JupyterServer.launch() as server:
        async with launched("--url", server.url, env={"JUPYTER_TOKEN": server.token}) as client:
            assert await call(client, "run_code", code="6 * 7") == "42"
            await call(client, "run_code", code="rows = [1]; numbers = (n for n in rows)")
            assert "could not be copied, and will not be rolled back: numbers" in await call(
                client, "checkpoint"
            )
            await call(client, "run_code", code="rows.append(2)")
            assert "only in part" in await call(client, "restore", checkpoint=1, fails=True)
            assert "numbers" in await call(client, "run_code", code="import os; os._exit(1)", fails=True)
            assert await call(client, "run_code", code="rows") == "[1]"
            kernel = int(await call(client, "run_code", code="import os; os.getpid()"))
            (command,) = (each for each in psutil.Process().children() if server.url in each.cmdline())
            command.send_signal(signal.SIGINT)
            assert eventually(lambda: not is_running(command.pid) and not is_running(kernel))
