"""Searching, with its filters and caches, in each way that a query can be ranked."""

import asyncio
import json
import math

import pytest

from sidecar.errors import Fault
from sidecar.servers import Caller, ToolFilter
from tests.harness.programs import eventually
from tests.harness.upstream import tool
from tests.servers.tool_search.bench import DIMENSIONS, NAMES, TOOLS, SharedHost, foreign_row, many, save

MODES = {
    "hybrid": ({}, {}),
    "vector": ({"ranking": "vector"}, {}),
    "above the in-memory limit": ({}, {"maxToolsInMemory": 3}),
}


@pytest.fixture(params=MODES)
def start_in_each_mode(request, start):
    search, limits = MODES[request.param]
    return lambda **sections: start(SharedHost(**limits), search=search, **sections)


@pytest.fixture(scope="module")
def big_table(milvus_server):
    """2,001 tools, of which the 12 of `team` are the least like any query here."""
    tools = many(1989) + [tool(f"team___job_{n}", f"Run job j{n}") for n in range(12)]
    milvus_server.fill("big", [foreign_row(one) for one in tools], flush=True)
    return milvus_server.vector("big", maxTools=5)


async def test_a_caller_allowed_12_tools_of_2001_gets_10_and_all_are_theirs(start_in_each_mode, big_table):
    subject = await start_in_each_mode(vector=big_table, expose=["list"])
    team = Caller("team", ToolFilter(allow=("team___*",)))
    wide = Caller("wide", ToolFilter(deny=("*_0000*",)))
    assert (await subject.names("handle widget w3 of kind k3"))[0] == "bulk___tool_00003"
    for query in ("handle widget w3 of kind k3", "bulk___tool_00003"):
        names = await subject.names(query, team)
        assert len(names) == 10
        assert all(name.startswith("team___") for name in names)
        assert len([name for name in await subject.names(query, wide) if "_0000" not in name]) == 10
    assert await subject.names("widget", Caller("none", ToolFilter(allow=()))) == []

    pages, cursor = [], None
    while not pages or cursor:
        result = await subject.server.call("x_higress_tool_list", {"cursor": cursor}, team)
        page = json.loads(result.body["content"][0]["text"])
        pages.append([one["name"] for one in page["tools"]])
        cursor = page["nextCursor"]
    assert [len(page) for page in pages] == [5, 5, 2]
    assert [name for page in pages for name in page] == sorted(f"team___job_{n}" for n in range(12))


@pytest.mark.parametrize("ranking", ["hybrid", "vector"])
async def test_a_row_newer_than_the_copy_is_filtered_too(start, milvus_lite, ranking):
    vector = milvus_lite.vector()
    milvus_lite.fill(vector["tableName"], [foreign_row(one) for one in TOOLS])
    subject = await start(
        SharedHost(maxToolsInMemory=0), vector=vector, search={"ranking": ranking, "refreshSeconds": 999}
    )
    with milvus_lite.client() as client:
        client.insert(vector["tableName"], [foreign_row(tool("secret___launch", "launch rockets"), created_at=1)])
    assert (await subject.names("launch rockets"))[0] == "secret___launch"
    names = await subject.names("launch rockets", Caller("a", ToolFilter(deny=("secret___*",))), topK=5)
    assert sorted(names) == NAMES


async def test_rows_that_others_wrote_oddly_get_sensible_answers(start_in_each_mode, milvus_lite):
    nested = json.dumps(json.dumps(tool("as_string", "Metadata stored as a string")))
    rows = [
        foreign_row(tool("plain", "An ordinary tool")),
        foreign_row({"description": "Has no name"}, id="nameless"),
        foreign_row({"name": "mute"}, content="Only content describes this"),
        foreign_row({"description": "Bare content"}, id='empty "\\', metadata={}),
        foreign_row({"description": "Metadata stored as a string"}, id="string", metadata=nested),
        foreign_row(tool("zero", "No direction"), vector=[0.0] * DIMENSIONS),
        foreign_row(tool("huge", "Not normalised"), vector=[-1e30] * DIMENSIONS),
    ]
    vector = milvus_lite.vector()
    milvus_lite.fill(vector["tableName"], rows, created_at=False, content_length=64)
    subject = await start_in_each_mode(vector=vector)
    found = {one["name"]: one for one in await subject.search("an ordinary tool")}
    assert next(iter(found)) == "plain"
    assert len(found) == 7
    assert found["nameless"] == {"description": "Has no name", "name": "nameless"}
    assert found["mute"] == {"name": "mute"}
    assert found['empty "\\'] == {"name": 'empty "\\', "description": "Bare content"}
    assert found["as_string"] == tool("as_string", "Metadata stored as a string")
    for query in ("the of and", "🙂🙂", "a" * 32_768, "x y. " * 6000, "\ud83d"):
        hits = (await subject.server.explain(query, None, Caller())).hits
        assert len(hits) == 7
        assert all(math.isfinite(hit.score) and hit.score == pytest.approx(sum(hit.parts.values())) for hit in hits)


async def test_a_collection_from_pymilvuss_quick_set_up_is_served(start_in_each_mode, milvus_lite, build, catalog_file):
    vector = milvus_lite.vector()
    with milvus_lite.client() as client:
        client.create_collection(vector["tableName"], DIMENSIONS)
        client.insert(vector["tableName"], [foreign_row(one, id=n + 1) for n, one in enumerate(TOOLS)])
    assert (await (await start_in_each_mode(vector=vector)).search("weather forecast"))[0] == TOOLS[2]
    with pytest.raises(Fault, match="cannot take our rows: its id is not a VarChar"):
        await build(vector=vector).index(save(catalog_file, many(1)))


async def test_a_name_that_rows_share_is_reported_and_copies_count_once(start, milvus_lite):
    vector, other = milvus_lite.vector(), tool("mail___send", "Post a letter")
    milvus_lite.fill(
        vector["tableName"], [foreign_row(one, id=str(n)) for n, one in enumerate([TOOLS[3], TOOLS[3], other])]
    )
    subject = await start(vector=vector)
    assert await subject.search("send an email") == [TOOLS[3], other]
    assert "Several rows share a name: mail___send" in subject.health.warnings[0]


@pytest.mark.parametrize("count", [0, 1])
async def test_an_empty_or_one_tool_catalog_answers(start_in_each_mode, source, catalog_file, count):
    save(catalog_file, TOOLS[:count])
    subject = await start_in_each_mode(sources=[source])
    assert await subject.search("anything") == TOOLS[:count]
    assert subject.health.state == "serving"


async def test_an_exact_name_comes_first_above_the_in_memory_limit(start, big_table):
    subject = await start(SharedHost(maxToolsInMemory=100), vector=big_table)
    assert (await subject.names("tool_01500"))[0] == "bulk___tool_01500"
    assert "limits.maxToolsInMemory" in subject.health.warnings[0]


async def test_a_repeated_query_gets_the_same_reply_until_the_catalog_changes(start, source, catalog_file):
    subject = await start(sources=[source])
    first = await subject.result("send an email")
    assert await subject.result("send an email") is first
    assert first.plain_json
    assert "mail___send" not in await subject.names("send an email", Caller("a", ToolFilter(deny=("mail___*",))))
    assert len(await subject.names("send an email", topK=2)) == 2
    save(catalog_file, TOOLS[:3])
    await eventually(lambda: subject.health.tools == 3)
    assert "mail___send" not in await subject.names("send an email")


async def test_the_reply_cache_forgets_the_oldest(start, source):
    subject = await start(sources=[source], search={"replyCacheBytes": 10_000})
    replies = [await subject.result(f"query {n}") for n in range(10)]
    assert await subject.result("query 9") is replies[9]
    assert await subject.result("query 0") is not replies[0]


async def test_format_results_gives_flat_objects(start, source):
    subject = await start(sources=[source])
    await subject.result("weather forecast", topK=1)
    result = await subject.result("weather forecast", Caller(options={"format": "results"}), topK=1)
    reply = json.loads(result.body["content"][0]["text"])
    assert reply["query"] == "weather forecast"
    assert [(one["title"], json.loads(one["content"])) for one in reply["results"]] == [(TOOLS[2]["name"], TOOLS[2])]


async def test_concurrent_queries_each_get_their_own_answer(start, big_table):
    subject = await start(vector=big_table)
    # The long ones are ranked in a thread.
    queries = [f"widget w{n} of kind k{n % 7}" + " the" * (3000 if n % 50 == 0 else 0) for n in range(200)]
    together = await asyncio.gather(*(subject.names(query, topK=11) for query in queries))
    for query, names in list(zip(queries, together, strict=True))[::10]:
        assert await subject.names(query) == names[:10]


async def test_examples_mend_a_miss_without_touching_the_rows(start, source, embedding_api, tmp_path):
    plain = await start(sources=[source])
    assert (await plain.names("report a bug to someone"))[0] != "github___create_issue"
    examples = tmp_path / "examples.jsonl"
    examples.write_text('{"query": "will it rain", "relevant": ["weather___get_forecast"]}\n')
    embedding_api.embedded.clear()
    search = {"examples": {"github___create_issue": ["report a bug"], "typo": "x"}, "examplesFile": str(examples)}
    taught = await start(sources=[source], search=search)
    assert sorted(embedding_api.embedded) == ["report a bug", "will it rain", "x"]
    assert (await taught.search("report a bug to someone"))[0] == TOOLS[0]
    assert (await taught.names("rain tomorrow"))[0] == "weather___get_forecast"
    assert "not in the catalog: typo" in taught.health.warnings[0]

    examples.write_text("{broken")
    await eventually(lambda: "examplesFile" in taught.health.warnings[0])
    assert (await taught.names("rain tomorrow"))[0] == "weather___get_forecast"


async def test_a_listing_can_be_paged_and_filtered_by_text(start, source):
    server = (await start(sources=[source], expose=["list"])).server
    listing = await server.listing(Caller(), offset=1, limit=1, text="REPOSITORY")
    assert (listing.tools, listing.total) == ([TOOLS[1]], 2)
    for cursor in ("nonsense", 5, "WzEsMl0=", "é"):
        with pytest.raises(Fault, match="invalid cursor"):
            await server.call("x_higress_tool_list", {"cursor": cursor}, Caller())
