import asyncio
import importlib
import json
import sys
from types import SimpleNamespace

import pytest

from sidecar.client import ClientError, MCPBaseTool, MCPSearchTool, tools
from tests.harness.upstream import RpcError, tool


def text_result(text, **rest):
    return {"content": [{"type": "text", "text": text}], **rest}


@pytest.fixture
def searcher(upstream):
    limit = {"anyOf": [{"type": "null"}, {"type": "integer"}]}
    server = upstream([tool("web_search", "Search", query={"type": "string"}, limit=limit), tool("fetch")])
    server.on_call = lambda _, arguments: text_result(json.dumps({"tools": [{"name": arguments["query"]}]}))
    return server


class Shouting(MCPBaseTool):
    def _parse_tool_result(self, content):
        return content[0].text.upper(), {"parts": len(content)}


@pytest.mark.parametrize("address", ["url", "sse_url"])
async def test_256_calls_each_get_their_own_result(searcher, address):
    async with MCPSearchTool(getattr(searcher, address), max_connections=8) as search:
        replies = await asyncio.gather(*(search.call({"query": f"q{n}"}) for n in range(256)))
    for n, (text, metadata) in enumerate(replies):
        assert json.loads(text) == [{"name": f"q{n}"}]
        assert metadata == {
            "status": "success",
            "queries": [f"q{n}"],
            "query_count": 1,
            "total_results": 1,
            "api_request_error": None,
        }
    assert [method for _, method, _ in searcher.requests].count("tools/list") == 1
    assert len(searcher.peers) <= 16


async def test_a_subclass_overrides_only_the_parser(everything):
    async with Shouting(everything.url, "echo") as echo:
        reply = await echo.call({"message": "hi"})
    assert reply == ("ECHO: HI", {"status": "success", "api_request_error": None, "parts": 1})


async def test_the_tool_is_found_among_the_servers_of_a_file(searcher, upstream, tmp_path):
    searcher.token, down = "a-long-token", upstream()
    down.stop()
    servers = {"down": {"url": down.url}, "web": {"url": searcher.sse_url, "auth_token": "a-long-token"}}
    (path := tmp_path / "mcp_server.json").write_text(json.dumps({"mcpServers": servers}))
    async with MCPSearchTool(name="web_search", servers_file=path) as search:
        assert (await search.call({"query": "q"}))[1]["total_results"] == 1


def refuse(*_):
    raise RpcError(-32602, "no such argument")


@pytest.mark.parametrize(
    ("arrange", "arguments", "reason"),
    [
        (lambda server: server.stop(), {}, "cannot be reached"),
        (lambda server: setattr(server, "on_call", refuse), {}, "no such argument"),
        (lambda server: setattr(server, "on_call", lambda *_: text_result("[]", isError=True)), {}, "[]"),
        (lambda server: setattr(server, "on_call", lambda *_: {"content": [{"type": "text"}]}), {}, "AttributeError"),
        (lambda server: server.tools.append(tool("file_search")), {}, "web_search, fetch, file_search"),
        (lambda server: None, "not an object", "ValueError"),
        (lambda server: None, {"query": object()}, "cannot be written as JSON"),
    ],
)
async def test_a_failure_is_a_status_and_never_an_exception(searcher, arrange, arguments, reason):
    arrange(searcher)
    async with MCPSearchTool(searcher.url) as search:
        text, metadata = await search.call(arguments)
    assert (metadata["status"], metadata["total_results"]) == ("error", 0)
    assert reason in metadata["api_request_error"]
    assert reason in text


@pytest.mark.parametrize("address", ["url", "sse_url"])
async def test_arguments_that_cannot_be_sent_do_not_harm_other_calls(searcher, address):
    async with MCPSearchTool(getattr(searcher, address), "web_search", timeout=10) as search:
        replies = await asyncio.gather(*(search.call({"query": q}) for q in ("a", "\ud83d", float("nan"), "b")))
    assert [metadata["status"] for _, metadata in replies] == ["success", "error", "error", "success"]


async def test_calls_are_spaced_by_the_rate_limit(searcher, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(tools, "time", SimpleNamespace(monotonic=lambda: 100))
    monkeypatch.setattr(tools, "asyncio", SimpleNamespace(**{**vars(asyncio), "sleep": sleep}))
    async with MCPSearchTool(searcher.url, "web_search", rate_limit=4) as search:
        await asyncio.gather(*(search.call({"query": "q"}) for _ in range(3)))
    assert waits == [0, 0.25, 0.5]


def test_one_tool_serves_one_event_loop_after_another(searcher):
    search = MCPSearchTool(searcher.url)
    assert [asyncio.run(search.call({"query": "q"}))[1]["status"] for _ in range(2)] == ["success"] * 2


@pytest.fixture
def adapter(monkeypatch):
    """verl needs PyTorch and Ray, so its three names are stood in for."""

    class BaseTool:
        def __init__(self, config, tool_schema):
            self.tool_schema = tool_schema

    schemas = SimpleNamespace(OpenAIFunctionToolSchema=SimpleNamespace(model_validate=dict), ToolResponse=dict)
    monkeypatch.setitem(sys.modules, "verl.tools.base_tool", SimpleNamespace(BaseTool=BaseTool))
    monkeypatch.setitem(sys.modules, "verl.tools.schemas", schemas)
    monkeypatch.setitem(sys.modules, "verl.utils.rollout_trace", SimpleNamespace(rollout_trace_op=lambda call: call))
    yield importlib.import_module("sidecar.client.verl").SearchTool
    del sys.modules["sidecar.client.verl"]


async def test_the_verl_adapter_reads_its_schema_from_the_server(adapter, searcher):
    searcher.token = "a-long-token"
    native = adapter({"type": "native", "url": searcher.url, "auth_token": "a-long-token", "timeout": "9"}, None)
    function = native.tool_schema["function"]
    assert (function["name"], function["description"]) == ("web_search", "Search")
    assert [each["type"] for each in function["parameters"]["properties"].values()] == ["string", "integer"]
    response, reward, metrics = await native.execute("id", {"query": "q"}, agent_data=None)
    await native.close()
    assert (response, reward, metrics["total_results"]) == ({"text": '[{"name": "q"}]'}, 0, 1)


def test_the_verl_adapter_refuses_a_misspelt_key(adapter):
    with pytest.raises(ClientError, match="Unknown key ratelimit"):
        adapter({"url": "http://127.0.0.1/mcp", "ratelimit": 1}, None)
