import json

import pytest

from sidecar.client import ClientError, Endpoint, read_servers_file


def test_remote_entries_are_read_and_commands_are_skipped(tmp_path):
    servers = {
        "verl": {"url": "http://a/sse", "auth_token": "t0ken"},
        "cursor": {"url": " https://b/mcp ", "type": "streamableHttp", "headers": {"X-Team": 7}},
        "windsurf": {"serverUrl": "http://c/events", "transport": "sse"},
        "local": {"command": "npx", "args": ["server"]},
        "off": {"url": "http://d/mcp", "disabled": True},
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}), encoding="utf-16")
    found = read_servers_file(path)
    assert found.servers == {
        "verl": Endpoint("http://a/sse", {"Authorization": "Bearer t0ken"}),
        "cursor": Endpoint("https://b/mcp", {"X-Team": "7"}, "streamable"),
        "windsurf": Endpoint("http://c/events", transport="sse"),
    }
    assert "local is a command" in found.skipped[0]
    assert "off is disabled" in found.skipped[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mcpServers": {\n"a": 1,}}', "not JSON.*line 2"),
        ("[]", "lists no servers"),
        ('{"mcpServers": {"a": "http://a"}}', "server a must be an object"),
        ('{"mcpServers": {"a": {}}}', "server a: it has no url"),
        ('{"mcpServers": {"a": {"url": "a:80/mcp"}}}', "not a server's URL"),
        ('{"mcpServers": {"a": {"url": "http://a", "headers": ["x"]}}}', "headers must map"),
        ('{"mcpServers": {"a": {"url": "http://a", "auth_token": "one\\ntwo"}}}', "Authorization.*cannot be sent"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    (path := tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ClientError, match=message):
        read_servers_file(path)


def test_an_endpoint_shows_no_credentials():
    assert repr(Endpoint("http://me:pw@host/mcp?key=k", {"X-Key": "k"})) == "http://***@host/mcp"
