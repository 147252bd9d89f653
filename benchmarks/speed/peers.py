"""What the service is measured against. Each runs as a script, perhaps under another Python or in another namespace."""

import json
import sys
import time
from pathlib import Path


def fastmcp(port, tools_path):
    from fastmcp import FastMCP
    from fastmcp.server.transforms.search import BM25SearchTransform
    from fastmcp.tools import Tool

    server = FastMCP("peer", transforms=[BM25SearchTransform(max_results=10)])
    for tool in json.loads(Path(tools_path).read_bytes())["tools"]:
        server.add_tool(Tool(name=tool["name"], description=tool.get("description"), parameters=tool["inputSchema"]))
    options = {"stateless_http": True, "json_response": True, "show_banner": False, "log_level": "error"}
    server.run("http", host="127.0.0.1", port=int(port), **options)


def bare_aiohttp(port, size):
    from aiohttp import web

    reply = b'{"result":"inputSchema"}'.ljust(int(size))

    async def handle(request):
        await request.read()
        return web.Response(body=reply, content_type="application/json")

    application = web.Application()
    application.router.add_post("/mcp", handle)
    web.run_app(application, host="127.0.0.1", port=int(port), access_log=None, print=None)


def bare_milvus(table, vectors_path):
    """Print the median milliseconds of the search that Higress makes for each query."""
    import numpy as np
    from pymilvus import MilvusClient

    client = MilvusClient("http://127.0.0.1:19530", "root", "Milvus")
    options = {"limit": 10, "output_fields": ["content", "metadata"], "search_params": {"params": {"ef": 16}}}
    times = []
    for vector in [*np.load(vectors_path)] * 4:
        started = time.perf_counter()
        assert len(client.search(table, [vector], **options)[0]) == 10
        times.append(time.perf_counter() - started)
    print(1000 * np.median(times))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
