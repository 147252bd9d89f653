import json
import os

import pytest
from mcp import Client, StdioServerParameters

from sidecar.client import Connection, Endpoint, MCPSearchTool
from tests.harness.service import COMMAND, ENV, cli, write_config

QUESTION = "ocean tide guitar"


def entry(name, config):
    return {"name": name, "type": "embedding-search", "path": f"/{name}", "config": config}


@pytest.mark.parametrize("indexed", [False, True])
async def test_a_file_and_a_server_answer_on_every_transport(
    file_store, remote_store, config_for, serve, embedding_api, tmp_path, indexed
):
    stores = {"file": file_store, "remote": remote_store}
    for store in stores.values():
        store.fill(indexed=indexed)
    entries = [entry(name, config_for(store)) for name, store in stores.items()]
    service = serve("--config", write_config(tmp_path / "config.yaml", *entries))
    for name, store in stores.items():
        assert service.wait_state(name, "serving")["tools"] == 40
        for url in (f"{service.url}/{name}", f"{service.url}/{name}/sse"):
            async with Connection(Endpoint(url)) as connection:
                result = await connection.call_tool("search_embeddings", {"question": QUESTION})
            store.assert_nearest(found := json.loads(result["content"][0]["text"]), QUESTION)
            async with MCPSearchTool(f"{url}?format=results") as tool:
                text, metadata = await tool.call({"question": QUESTION})
            assert [hit["content"] for hit in json.loads(text)] == [match["segment_text"] for match in found]
            assert (metadata["status"], metadata["total_results"]) == ("success", len(found))

    # As in a desktop client's entry for the original: variables, and no configuration.
    embedding_api.dialect, embedding_api.dimensions = "voyage", 30
    for store in stores.values():
        variables = {"TURSO_URL": store.url, "TURSO_AUTH_TOKEN": store.token, "VOYAGE_API_KEY": "pa-a-long-key"}
        env = {**os.environ, **ENV, **variables, "VOYAGE_BASE_URL": embedding_api.url}
        async with Client(StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "stdio"], env=env)) as client:
            result = await client.call_tool("search_embeddings", {"question": QUESTION})
        store.assert_nearest(json.loads(result.content[0].text), QUESTION)
        assert embedding_api.requests[-1] == {"model": "voyage-01", "input": QUESTION}


def test_the_commands_load_search_and_check(embedding_api, tmp_path):
    config = {"database": {"url": "talks.db"}, "embedding": embedding_api.config()}
    path = write_config(tmp_path / "config.yaml", entry("talks", config))
    (tmp_path / "Pilot.srt").write_text("1\n00:01:05,000 --> 00:01:09,000\nHow tides work\n", encoding="utf-16")
    missing = cli("check", "--config", path)
    assert (missing.returncode, "does not exist" in missing.stdout) == (1, True)
    assert "1 segment added" in cli("index", "--config", path, tmp_path / "Pilot.srt").stdout
    [hit] = json.loads(cli("search", "--config", path, "tides work", "--json").stdout)["results"]
    assert (hit["episode_title"], hit["segment_text"], hit["start_time"]) == ("Pilot", "How tides work", 65)
