import pytest
from mcp import Client
from mcp.client.sse import sse_client
from mcp_types import methods
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from tests.harness.mcp import echo, text_of
from tests.harness.service import tool_call

MODERN = "2026-07-28"


def request(method, params=None, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method} | ({} if params is None else {"params": params})


@pytest.fixture
async def service(replica):
    return await replica(echo())


@pytest.mark.parametrize("mode", ["auto", "legacy", MODERN, "sse"])
async def test_the_python_client_works(service, mode):
    client = (
        Client(sse_client(f"{service.url}/echo/sse")) if mode == "sse" else Client(f"{service.url}/echo", mode=mode)
    )
    async with client:
        assert (await client.list_tools()).tools[0].name == "echo"
        assert (await client.call_tool("echo", {"text": "a\n你"})).content[0].text == "a\n你"
        assert (await client.call_tool("fault", {})).is_error


@pytest.mark.parametrize(("asked", "given"), [*((v, v) for v in HANDSHAKE_PROTOCOL_VERSIONS), ("1999", "2025-11-25")])
async def test_the_version_is_negotiated(service, asked, given):
    result = (await service.post("/echo", request("initialize", {"protocolVersion": asked})))[1]["result"]
    assert (result["protocolVersion"], result["serverInfo"]["name"], result["instructions"]) == (
        given,
        "echo",
        "Echoes.",
    )
    assert "tools" in result["capabilities"]


@pytest.mark.parametrize("version", [*HANDSHAKE_PROTOCOL_VERSIONS, MODERN])
async def test_the_fast_path_writes_what_the_sdk_would(service, version):
    body, headers = tool_call("echo", {"text": "hi"}), {"MCP-Protocol-Version": version}
    if version == MODERN:
        prefix = "io.modelcontextprotocol/"
        body["params"]["_meta"] = {f"{prefix}protocolVersion": version, f"{prefix}clientCapabilities": {}}
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "echo"}
    _, reply = await service.post("/echo", body, headers)
    assert text_of(reply) == "hi"
    assert reply["result"] == methods.serialize_server_result("tools/call", version, reply["result"])


async def test_a_rich_result_passes_whole(service):
    image = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
    result = {"content": [image], "structuredContent": {"a": [1, None]}, "isError": True, "_meta": {"k": "v"}}
    assert (await service.call(tool="raw", result=result))[1]["result"] == result


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"", 400, -32700),
        (b"{", 400, -32700),
        (b'"\xff"', 400, -32700),
        (b"[]", 400, -32600),
        (b"7", 400, -32600),
        ({"id": 1, "method": "ping"}, 400, -32600),
        ({"jsonrpc": "2.0", "id": 1}, 400, -32600),
        (request("ping", id={}), 400, -32600),
        (request("ping", id=None), 400, -32600),
        (request("ping", []), 400, -32600),
        (request("no/such"), 200, -32601),
        (request("tools/call"), 200, -32602),
        (request("tools/call", {"name": ["echo"]}), 200, -32602),
        (tool_call("echo", "text"), 200, -32602),
        (tool_call("absent", {}), 200, -32602),
        (request("tools/list", {"cursor": 7}), 200, -32602),
        (tool_call("crash", {}), 200, -32603),
        (tool_call("raw", {"result": {"content": 7}}), 200, -32603),
    ],
)
async def test_a_malformed_message_gets_the_protocols_error(service, body, status, code):
    got, reply = await service.post("/echo", body)
    assert (got, reply["error"]["code"]) == (status, code)
    assert "private detail" not in str(reply)


async def test_notifications_and_responses_are_accepted(service):
    for body in ({"jsonrpc": "2.0", "method": "notifications/initialized"}, {"jsonrpc": "2.0", "id": 1, "result": {}}):
        assert await service.post("/echo", body) == await service.post("/echo", [body]) == (202, None)


async def test_batches_work_in_the_revisions_that_have_them(service):
    batch = [tool_call("echo", {"text": "x"}, "a"), {"jsonrpc": "2.0", "method": "n"}, 7, request("ping", id=2)]
    status, replies = await service.post("/echo", batch)
    assert (status, [reply["id"] for reply in replies]) == (200, ["a", None, 2])
    assert (await service.post("/echo", batch, {"MCP-Protocol-Version": "2025-06-18"}))[0] == 400


async def test_an_unknown_version_header_is_told_what_is_supported(service):
    status, reply = await service.post("/echo", request("tools/list"), {"MCP-Protocol-Version": "1999-01-01"})
    assert (status, reply["error"]["data"]["supported"]) == (400, [MODERN])
