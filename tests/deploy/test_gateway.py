"""Two replicas behind a real Envoy."""

import asyncio
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.harness.embedding_api import EmbeddingApi
from tests.harness.envoy import Envoy
from tests.harness.programs import eventually, listening, program, wait_for
from tests.harness.redis import Redis
from tests.harness.scrape import total
from tests.harness.service import Service, cli, write_config
from tests.harness.traffic import PATH, Traffic, catalog, words_of

SIZE = 20


@pytest.fixture(scope="module")
def site(tmp_path_factory, milvus_lite):
    program("envoy", "run .ci/run")
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "tools.json").write_text(json.dumps(catalog(SIZE)))
    with ExitStack() as stack:
        redis, api = stack.enter_context(Redis(folder)), stack.enter_context(EmbeddingApi())
        config = {
            "vector": milvus_lite.vector(),
            "embedding": api.config(),
            "search": {"ranking": "vector"},  # So that a call waits for as long as the embedding API does.
            "sources": [{"name": "catalog", "file": "tools.json"}],
        }
        entry = {"name": "tools", "type": "tool-search", "path": PATH, "config": config}
        path = write_config(folder / "config.yaml", entry, redis={"address": redis.address})
        replicas = []
        for _ in range(2):
            replicas.append(stack.enter_context(Service(folder, "--config", path, "--drain-delay", 1)))
            wait_for(lambda: replicas[-1].entry("tools")["tools"] == SIZE, "the catalog")
        yield SimpleNamespace(url=stack.enter_context(Envoy(folder, PATH, replicas)).url, replicas=replicas, api=api)


def searches_answered_by(replica):
    return total(replica, "requests_total", tool="x_higress_tool_search")


@pytest.mark.parametrize("transport", ["streamable", "sse"])
async def test_a_real_client_is_served_by_both_replicas(site, transport):
    from mcp import Client
    from mcp.client.sse import sse_client

    before = [searches_answered_by(replica) for replica in site.replicas]
    async with Client(site.url + PATH if transport == "streamable" else sse_client(f"{site.url}{PATH}/sse")) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["x_higress_tool_search"]
        for number in range(4):
            result = await client.call_tool("x_higress_tool_search", {"query": words_of(number)})
            assert json.loads(result.content[0].text)["tools"][0]["name"] == f"tool{number}"
    assert all(searches_answered_by(replica) > count for replica, count in zip(site.replicas, before, strict=True))


def test_check_sees_who_answers_through_the_gateway(site):
    done = cli("check", "--url", site.url)
    assert done.returncode == 0, done.stdout
    assert "this service answers POSTs" in done.stdout
    assert "this service holds SSE streams" in done.stdout
    assert cli("check", "--url", f"{site.url}/not-routed").returncode == 1


async def test_stopping_a_replica_under_load_loses_no_accepted_call(site):
    leaving, staying = site.replicas
    async with Traffic(lambda: site.url, SIZE) as traffic:
        traffic.start(clients=12, pause=0.01)
        await eventually(lambda: traffic.outcomes()["ok"] > 50, "load")

        # Hold every client in a call until the replica has stopped listening, or has had the time to.
        site.api.hang = True
        await eventually(lambda: sum(total(replica, "calls_in_flight") for replica in site.replicas) == 24, "24 calls")
        assert all(total(leaving, name) for name in ("calls_in_flight", "open_streams"))
        held = [call for call in traffic.calls if not call.outcome]
        stopped = asyncio.create_task(asyncio.to_thread(leaving.stop))
        await eventually(lambda: not listening(leaving.mcp_port), "the replica to stop listening")
        site.api.hang = False
        assert await stopped == 0
        await eventually(lambda: total(staying, "open_streams") == 12, "every SSE client to reconnect")

    assert [call for call in held if call.outcome != "ok"] == []
    # A POST for a stream that is closing is told so, and is not accepted.
    assert [c for c in traffic.calls if c.outcome != "ok" and (c.transport, c.detail[:3]) != ("sse", "404")] == []
