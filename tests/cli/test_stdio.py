import json
import os

import pytest
from mcp import Client, StdioServerParameters

from tests.harness.mcp import echo
from tests.harness.service import COMMAND, ENV, cli, tool_call, write_config


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_real_client_can_use_any_entry(tmp_path, mode):
    config = write_config(tmp_path / "c.yaml", echo(), echo("b", "/b", greeting="b:"), enable=False)
    arguments = [*COMMAND[1:], "stdio", "--config", str(config), "--server", "b"]
    async with Client(
        StdioServerParameters(command=COMMAND[0], args=arguments, env=os.environ | ENV), mode=mode
    ) as client:
        assert (await client.call_tool("echo", {"text": "你好"})).content[0].text == "b:你好"


def test_stdout_holds_only_protocol_and_bad_lines_get_errors(tmp_path):
    config = write_config(tmp_path / "c.yaml", echo(volumn=1), limits={"maxBodyBytes": 200})
    lines = ["{", "", "x" * 1000, json.dumps(tool_call("crash", {}, 1)), json.dumps(tool_call("echo", {}, 2))]
    result = cli("stdio", "--config", config, input="\r\n".join(lines))
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert sorted(reply.get("error", {"code": 0})["code"] for reply in replies) == [-32700, -32603, -32600, 0]
    assert result.returncode == 0
    assert "Did you mean volume?" in result.stderr


def test_with_several_entries_it_asks_for_one(tmp_path):
    result = cli("stdio", "--config", write_config(tmp_path / "c.yaml", echo(), echo("b", "/b")), input="")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--server with the name or path of one of: echo (/echo), b (/b)" in result.stderr
