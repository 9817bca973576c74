import contextlib
import signal
import sys

import anyio
import psutil
import pytest
from mcp import Client, StdioServerParameters

from langcode.jupyter import JupyterServer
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
    assert " ".join(tools) == "run_code restart checkpoint restore variables list_files read_file write_file"
    assert list(tools["run_code"].input_schema["properties"]) == ["code"]
    assert len({tool.description for tool in tools.values()}) == len(tools)
    assert [name for name in tools if tools[name].annotations.read_only_hint] == [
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
    assert "state is lost" in await call(client, "run_code", code="os._exit(1)", fails=True)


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
    assert "run_code" in await call(client, "read_file", path="b", fails=True)
    assert "missing.txt" in await call(client, "read_file", path="missing.txt", fails=True)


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


async def test_url_and_ctrl_c():
    with JupyterServer.launch() as server:
        async with launched("--url", server.url, env={"JUPYTER_TOKEN": server.token}) as client:
            assert await call(client, "run_code", code="6 * 7") == "42"
            assert "local" in await call(client, "checkpoint", fails=True)
            kernel = int(await call(client, "run_code", code="import os; os.getpid()"))
            (command,) = (each for each in psutil.Process().children() if server.url in each.cmdline())
            command.send_signal(signal.SIGINT)
            assert eventually(lambda: not is_running(command.pid) and not is_running(kernel))
