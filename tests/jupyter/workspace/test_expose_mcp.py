import os
import subprocess
import sys

import mcp
import pytest
from mcp import types
from mcp.server import Server

from langcode.errors import ToolError, UsageError
from langcode.jupyter import AsyncJupyter, Jupyter, Sandbox
from tests.frontends import shop
from tests.jupyter.workspace.conftest import run
from tests.jupyter.workspace.test_expose import failure
from tests.support.processes import eventually, is_running

COMMAND = [sys.executable, shop.__file__]


def test_tools_are_typed_and_documented_functions(jupyter):
    tools = jupyter.expose_mcp(shop.server)
    assert list(tools) == list(jupyter.exposed)
    assert '"count": {"type": "integer"}' in tools["corner_shop.stock"].stub
    run(jupyter, "import inspect; shop = corner_shop")
    assert run(jupyter, "print(inspect.signature(shop.stock))") == (
        "(item: str, warehouse: str | None = None) -> dict"
    )
    assert "How many of an item are left." in run(jupyter, "help(corner_shop)")
    assert (
        run(jupyter, "shop.stock('tea'), shop.list_prices()") == "({'item': 'tea', 'count': 7}, [2.5, 4.0])"
    )
    assert run(jupyter, "(await corner_shop.stock(item='tea', warehouse='B'))['count']") == "3"
    assert [image.content for image in jupyter.run_cell("shop.photo()").images] == [shop.PIXEL]
    assert failure(jupyter, "shop.stock('rum')").endswith("We do not sell rum.")
    assert failure(jupyter, "shop.stock(1)").startswith("TypeError: Bad arguments")
    assert run(jupyter, "import sys; 'mcp' in sys.modules") == "False"
    jupyter.withdraw("corner_shop.stock")
    assert run(jupyter, "hasattr(corner_shop, 'stock'), corner_shop.list_prices()") == "(False, [2.5, 4.0])"


def test_a_command_serves_a_sandbox_and_its_forks_and_is_started_again_if_it_dies(bubblewrap):
    with Jupyter.local(sandbox=Sandbox()) as jupyter:
        jupyter.expose_mcp(COMMAND, name="shop", environ={"SHOP_KEY": "k3y"})
        assert run(jupyter, "import os; shop.whoami()[1], 'SHOP_KEY' in os.environ") == "('k3y', False)"
        assert failure(jupyter, "shop.crash()").startswith(
            "ConnectionError: The connection to the MCP server"
        )
        with jupyter.fork() as branch:
            pid = int(run(branch, "print(shop.whoami()[0])"))
        assert run(jupyter, "print(shop.whoami()[0])") == str(pid)
    assert eventually(lambda: not is_running(pid))


def test_a_url_with_headers(jupyter):
    with subprocess.Popen([*COMMAND, "http"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            jupyter.expose_mcp(url, "shop", headers={"x-key": "k3y"})
            assert run(jupyter, "shop.whoami()[1]") == "'k3y'"
            said = [failure(jupyter, code) for code in ("shop.crash()", "shop.whoami()")]
        finally:
            process.kill()
    assert all(text.startswith("ConnectionError") and url not in text for text in said), said


@pytest.mark.anyio
async def test_a_connected_client_with_pages_of_oddly_named_tools(tmp_path):
    names = ["a-b", "a_b", "import", "3d.view", *(f"report{n}" for n in range(200)), "refundOrder"]
    schema = {"type": "object", "properties": {"from": {"type": "integer", "minimum": 1}}}
    called = []

    async def list_tools(context, params):
        start = int((params and params.cursor) or 0)
        page = [types.Tool(name=name, input_schema=schema) for name in names[start : start + 50]]
        return types.ListToolsResult(tools=page, next_cursor=str(start + 50) if names[start + 50 :] else None)

    async def call_tool(context, params):
        called.append((params.name, params.arguments))
        return types.CallToolResult(content=[types.TextContent(text='{"ok": true}')])

    server = Server("odd", on_list_tools=list_tools, on_call_tool=call_tool)
    async with mcp.Client(server) as client, AsyncJupyter.local(cwd=tmp_path) as jupyter:
        tools = await jupyter.expose_mcp(client, approve=lambda call: call.arguments["from_"] != 9)
        assert len(tools) == len(names)
        code = "odd.a_b(), odd.a_b_2(from_=1), odd.import_(**{'from': 2}), odd._3d_view(None)"
        assert "{'ok': True}" in (await jupyter.run_cell(code)).text
        assert "less than the minimum" in (await jupyter.run_cell("odd.a_b(0)")).text
        assert "not approved" in (await jupyter.run_cell("odd.a_b('9')")).text
        found = await jupyter.run_cell("print(search_tools('refunding orders'))")
        assert found.text.startswith("def odd.refundOrder(from_: int | None = None)")
    assert called == [("a_b", {}), ("a-b", {"from": 1}), ("import", {"from": 2}), ("3d.view", {})]


def test_a_server_that_cannot_be_used_says_why(jupyter):
    with pytest.raises(ToolError, match="SHOP_KEY is missing"):
        jupyter.expose_mcp([sys.executable, "-c", "raise SystemExit('SHOP_KEY is missing')"])
    with pytest.raises(ToolError, match="No such file"):
        jupyter.expose_mcp([os.path.join(os.path.dirname(shop.__file__), "absent")])
    with pytest.raises(UsageError, match="command as a list"):
        jupyter.expose_mcp("python shop.py")
    with pytest.raises(UsageError, match="identifier"):
        jupyter.expose_mcp(shop.server, "my-shop")
    assert jupyter.exposed == {}


@pytest.mark.anyio
async def test_a_read_only_hint_is_heeded():
    hints = {
        "yes": {"readOnlyHint": True},
        "no": {"readOnlyHint": False},
        "titled": {"title": "T"},
        "bare": None,
    }

    async def list_tools(context, params):
        schema = {"type": "object"}
        tools = [types.Tool(name=name, input_schema=schema, annotations=hint) for name, hint in hints.items()]
        return types.ListToolsResult(tools=tools)

    async with AsyncJupyter.local() as jupyter:
        await jupyter.expose_mcp(Server("hinted", on_list_tools=list_tools))
        await jupyter.expose(len, read_only=True)
        assert [name for name, tool in jupyter.exposed.items() if tool.read_only] == ["hinted.yes", "len"]
