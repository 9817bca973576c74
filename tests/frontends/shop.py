"""An MCP server for the tests: `python shop.py` serves standard input, and `python shop.py http` a free port."""

import base64
import os
import socket
import sys

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
server = MCPServer("corner-shop", log_level="ERROR")


class Stock(BaseModel):
    item: str
    count: int


@server.tool()
def stock(item: str, warehouse: str | None = None) -> Stock:
    """How many of an item are left."""
    if item != "tea":
        raise ToolError(f"We do not sell {item}.")
    return Stock(item=item, count=3 if warehouse else 7)


@server.tool(name="list-prices")
def prices() -> list[float]:
    return [2.5, 4.0]


@server.tool()
def photo() -> Image:
    return Image(data=base64.b64decode(PIXEL), format="png")


@server.tool()
def whoami(context: Context) -> list[str]:
    request = context.request_context.request
    return [str(os.getpid()), request.headers["x-key"] if request else os.environ.get("SHOP_KEY", "")]


@server.tool()
def crash() -> None:
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvicorn

        listener = socket.create_server(("127.0.0.1", 0))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
        anyio.run(
            uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).serve, [listener]
        )
    else:
        server.run()
