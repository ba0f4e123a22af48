"""An MCP server for the tests. With a transport and a port as its arguments, it serves HTTP on loopback."""

import os
import sys

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def find_order(order_id: int) -> str:
    """Look up one order."""
    if order_id != 7:
        raise ToolError(f"there is no order {order_id}")
    return "order 7 was shipped on Monday"


@server.tool()
def variable(name: str) -> str:
    return str(os.getpid()) if name == "pid" else os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
async def slow() -> str:
    await anyio.sleep(60)
    return "late"


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


for name in ("read_file", "orders.list", "orders_list", "x" * 70):
    server.tool(name=name)(lambda name=name: f"this is {name}")

if __name__ == "__main__":
    server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2])) if sys.argv[1:] else server.run()
