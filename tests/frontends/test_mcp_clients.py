"""What MCP clients need of the server: answers and descriptions that they accept, and their form of configuration."""

import base64
import contextlib
import io
import json
import random
import traceback
from datetime import timedelta
from types import SimpleNamespace

import anyio
import httpx2
import pytest
import uvicorn
from mcp import Client
from mcp.server.mcpserver import MCPServer
from PIL import Image

from langcode.errors import DataError, ToolError
from langcode.frontends._cli.servers import listen
from langcode.frontends._mcp.config import ServerKeywords
from langcode.frontends._mcp.descriptions import run_code_description
from langcode.frontends._mcp.http import HttpApp
from langcode.frontends._mcp.server import KernelSource, build_server, read_servers
from langcode.frontends._mcp.tools import KernelTools
from langcode.frontends.openai import tool_messages
from langcode.jupyter import ExecutionResult, ImageString, KernelPool
from langcode.tools import Tool

pytestmark = pytest.mark.anyio

MINUTE = timedelta(minutes=1)
DOCS = "Look a record up in the régional store, and return its fields. " * 4


def look_up(key: str, limit: int = 10) -> str:
    return key


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def pool(folder):
    with KernelPool(size=0, cwd=folder) as pool:
        yield pool


@pytest.fixture(scope="module")
async def client(pool):
    store = MCPServer("store", log_level="ERROR")
    for number in range(15):
        store.add_tool(look_up, name=f"find_{number}", description=f"{DOCS} Topic{chr(97 + number)}.")
    kernels = KernelSource(pool, {"store": ServerKeywords(server=store)}, MINUTE, MINUTE)
    async with kernels.open() as jupyter:
        tools = KernelTools(jupyter, MINUTE, MINUTE)
        async with Client(
            build_server(lambda _: contextlib.nullcontext(tools), kernels, jupyter.exposed)
        ) as client:
            yield client


async def test_fifteen_tools_fit_and_the_rest_can_be_found_as_it_says(client):
    tools = (await client.list_tools()).tools
    assert (
        max(len(text.encode()) for text in [client.instructions, *(each.description for each in tools)])
        <= 2048
    )
    assert "store.find_14(key: str, limit: int = 10) -> str" in tools[0].description
    assert "search_tools(" in tools[0].description and "search_tools(" in client.instructions
    code = "print(search_tools('topico')); print(sum(name.startswith('find') for name in dir(store)))"
    said = (await client.call_tool("run_code", {"code": code})).content[0].text
    assert said.startswith("def store.find_14(") and DOCS in said and said.split()[-1] == "15"


@pytest.mark.parametrize(
    ("count", "stem"), [(1, "f" * 3000), (30, "查" * 60), (200, "find_record")], ids=range(3)
)
def test_any_number_of_tools_fits(count, stem):
    tool = Tool(look_up, description=DOCS)
    names = [f"server{n * 2 // count}.{stem}{n}" for n in range(count)]
    text = run_code_description(dict.fromkeys(names, tool))
    shown = set(text.splitlines()).intersection(names)
    assert len(text.encode()) <= 2048 and "search_tools(" in text
    assert text.endswith(f"[{count - len(shown)} more]")
    assert count == 1 or {name.partition(".")[0] for name in shown} == {"server0", "server1"}


def png(width, height, *, noisy=False):
    image = Image.new("RGB", (width, height), "teal")
    if noisy:
        image.frombytes(random.Random(0).randbytes(width * height * 3))
    file = io.BytesIO()
    image.save(file, "png", compress_level=1)
    return file.getvalue()


def size_of(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded))).size


async def test_images_are_scaled_to_fit_with_the_text(client, folder):
    (folder / "tall.png").write_bytes(png(50, 12_000))
    (folder / "dense.png").write_bytes(png(600, 600, noisy=True))
    show = "from IPython.display import Image, display\n"
    for tool, arguments, count in [
        ("run_code", {"code": f"{show}Image('tall.png')"}, 1),
        ("run_code", {"code": f"{show}print('😀' * 30_000); display(*[Image('dense.png')] * 4)"}, 4),
        ("read_file", {"path": "tall.png"}, 1),
        ("read_file", {"path": "dense.png"}, 1),
    ]:
        result = await client.call_tool(tool, arguments)
        sizes = [size_of(part.data) for part in result.content if part.type == "image"]
        (text,) = (part.text for part in result.content if part.type == "text")
        assert (result.is_error, len(sizes)) == (False, count)
        assert max(map(max, sizes)) <= 8000 and len(json.dumps(result.model_dump(mode="json"))) < 1_000_000
        assert "To fit the limits, image 1 was" in text


def test_the_adapters_scale_images_too():
    from langcode.frontends.smolagents import Executor

    tall = ImageString("base64.png", base64.b64encode(png(60, 12_000)).decode())
    (message,) = tool_messages({"call": ExecutionResult([], False, "[image]", [tall])})
    text, image = message["output"]
    assert "to 40 x 8000 pixels" in text["text"]
    assert size_of(image["image_url"].partition(",")[2]) == (40, 8000)

    step = SimpleNamespace(observations="[image]", observations_images=None)
    Executor.show_images(SimpleNamespace(_images=[tall]), step)
    assert (step.observations, [each.size for each in step.observations_images]) == (
        text["text"],
        [(40, 8000)],
    )


@pytest.mark.parametrize(
    ("name", "data", "mime_type"),
    [
        (
            "Q1 #2.xlsx",
            b"PK\3\4\xff" * 140_000,
            "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
        ),
        ("report.pdf", b"%PDF\xff", "application/pdf"),
        ("zeros", b"\0\0", "application/octet-stream"),
    ],
    ids=range(3),
)
async def test_a_binary_file_is_a_resource(client, folder, name, data, mime_type):
    (folder / name).write_bytes(data)
    result = await client.call_tool("read_file", {"path": name})
    resource = result.content[1].resource
    assert (base64.b64decode(resource.blob), resource.mime_type) == (data, mime_type)
    assert len(result.model_dump_json()) < 1_000_000


async def test_a_resource_has_a_limit(client, folder):
    (folder / "big.xlsx").write_bytes(b"\xff" * 700_001)
    result = await client.call_tool("read_file", {"path": "big.xlsx"})
    assert result.is_error and "the limit is 700,000" in result.content[0].text


def configured(tmp_path, **servers):
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    return read_servers([], tmp_path / "servers.json")


def test_variables_are_expanded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", '"\\1${EMPTY}')
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    assert configured(
        tmp_path,
        a={
            "command": "${UNSET:-python}",
            "args": ["-k=${KEY}", "$KEY", "${EMPTY}"],
            "env": {"K": "${env:KEY}"},
        },
        b={"url": "${EMPTY:-http://127.0.0.1:1}/mcp${UNSET:-}", "headers": {"X": "Bearer ${KEY:-no}"}},
        c={"command": "${UNSET}", "disabled": True},
    ) == {
        "a": {"server": ["python", '-k="\\1${EMPTY}', "$KEY", ""], "environ": {"K": '"\\1${EMPTY}'}},
        "b": {"server": "http://127.0.0.1:1/mcp", "headers": {"X": 'Bearer "\\1${EMPTY}'}},
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "x", "env": {"A": "s3cret ${UNSET}"}}, "'shop' needs the environment variable UNSET"),
        ({"command": "x", "env": {"A": ["s3cret"]}}, 'in "env" that is not text'),
        ({"command": "x", "args": "s3cret"}, 'a list as its "args"'),
        ({"url": "s3cret"}, "does not start with http"),
    ],
)
def test_a_faulty_entry_is_named_without_its_values(tmp_path, monkeypatch, entry, message):
    monkeypatch.delenv("UNSET", raising=False)
    with pytest.raises(DataError, match=message) as raised:
        configured(tmp_path, shop=entry)
    assert "s3cret" not in str(raised.value)


def test_a_file_in_another_encoding_is_not_quoted(tmp_path):
    (tmp_path / "servers.json").write_bytes(b'{"key": "s3cret", "name": "caf\xe9"}')
    with pytest.raises(DataError, match="UnicodeDecodeError") as raised:
        read_servers([], tmp_path / "servers.json")
    assert "s3cret" not in str(raised.value)


@pytest.fixture(scope="module")
async def url(pool):
    app = HttpApp(KernelSource(pool, {}, MINUTE, MINUTE), {}, "t", 1, MINUTE, ["https://App.example/"])
    listener, address = listen("127.0.0.1", 0)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    async with anyio.create_task_group() as group:
        group.start_soon(server.serve, [listener])
        yield f"{address}mcp"
        server.should_exit = True


async def test_a_failed_connection_shows_no_secret(pool, url, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KEY", "s3cret é\n")
    for entry in ({"command": "/absent/${KEY}"}, {"url": url, "headers": {"X-Key": "${KEY}"}}):
        with pytest.raises(ToolError, match="shop: ") as raised:
            async with KernelSource(pool, configured(tmp_path, shop=entry), MINUTE, MINUTE).open():
                pass
        assert "s3cret" not in "".join(traceback.format_exception(raised.value)) + caplog.text
        monkeypatch.setenv("KEY", "s3cret\n")


async def test_a_foreign_origin_is_refused(url):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    headers = {"Authorization": "Bearer t", "Accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=headers) as http:
        for origin in ("https://other.example", "null", "", "http://localhost.other.example"):
            assert (await http.post(url, json=body, headers={"Origin": origin})).status_code == 403
        rebound = {"Origin": "http://other.example", "Host": "other.example", "Authorization": ""}
        assert (await http.get(url, headers=rebound)).status_code == 403
        for origin in (url.removesuffix("/mcp"), "http://localhost:6274", "https://app.example"):
            assert (await http.post(url, json=body, headers={"Origin": origin})).status_code == 200
        assert (await http.post(url, json=body)).status_code == 200
