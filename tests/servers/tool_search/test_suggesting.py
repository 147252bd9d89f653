"""`search.suggest`, and what `check` says of languages."""

import asyncio

import pytest
from pydantic import ValidationError

from sidecar.servers.tool_search.commands.examples import ExampleFilter
from sidecar.servers.tool_search.config import SearchConfig, SuggestConfig
from sidecar.servers.tool_search.examples.chat import ChatModel, UnusableAnswer, describe_tool
from tests.harness.programs import eventually
from tests.harness.upstream import tool
from tests.servers.tool_search.bench import NAMES, TOOLS, SharedHost, many, save

ISSUE = "github___create_issue"


async def wait_suggested(subject, count):
    await eventually(lambda: subject.health.details["examples"]["suggested"] == count, f"{count} suggested examples")


@pytest.mark.parametrize("limit", [100, 0])
async def test_each_new_or_changed_tool_is_asked_about_once(start, source, catalog_file, chat_api, limit):
    chat_api.answers[ISSUE] = ["report a bug to someone", "报告问题"]
    chat_api.fail_next = [429, 429, 429]
    suggest = chat_api.config(languages=["en", "zh"], baseURL=f"{chat_api.origin}/v1/chat/completions?api-version=1")
    sections = {"sources": [source], "search": {"suggest": suggest}, "overrides": {"mail___*": {"hidden": True}}}
    first = await start(SharedHost(maxToolsInMemory=limit), **sections)
    await wait_suggested(first, 5)
    assert sorted(chat_api.answered) == [name for name in NAMES if name != "mail___send"]
    assert ("en, zh" in chat_api.requests[0]["messages"][0]["content"], chat_api.query_string) == (
        True,
        "api-version=1",
    )
    assert (await first.search("report a bug"))[0] == (await first.search("报告问题"))[0] == TOOLS[0]
    await first.close()

    chat_api.answered.clear()
    chat_api.answers[ISSUE] = ["file a ticket"]
    second = await start(SharedHost(maxToolsInMemory=limit), **sections)
    save(catalog_file, [{**TOOLS[0], "description": "Open a ticket"}, *TOOLS[1:], tool("new___one", "Is new")])
    await eventually(lambda: second.health.details["suggestions"] == {"done": 5, "total": 5, "failed": 0})
    assert sorted(chat_api.answered) == [ISSUE, "new___one"]
    assert [one.query for one in await second.server.examples(ExampleFilter(ISSUE))] == ["file a ticket"]


async def test_progress_never_counts_a_tool_that_has_no_suggestions(start, source, catalog_file, chat_api):
    chat_api.answers["new___one"] = "I would rather not."
    subject = await start(sources=[source], search={"suggest": chat_api.config()})
    await wait_suggested(subject, 5)
    save(catalog_file, [*TOOLS, tool("new___one", "Is new")])
    while (progress := subject.health.details["suggestions"])["total"] < 6:
        await asyncio.sleep(0)  # So that every state that a request could meet is seen.
    assert progress["done"] <= 5


async def test_two_replicas_ask_about_each_tool_once(replica, redis, milvus_lite, embedding_api, chat_api, tmp_path):
    config = {
        "vector": milvus_lite.vector(),
        "embedding": embedding_api.config(),
        "search": {"suggest": chat_api.config()},
        "sources": [{"name": "file", "file": save(tmp_path / "tools.json", many(40))}],
    }
    entry = {"name": "s", "type": "tool-search", "path": "/s", "config": config}
    chat_api.status = 503
    both = [await replica(entry, redis={"address": redis.address}) for _ in range(2)]
    await eventually(lambda: "is failing (HTTP 503" in both[0].warnings() + both[1].warnings())
    assert [one.entry("s")["state"] for one in both] == ["serving"] * 2
    chat_api.status = None
    await eventually(lambda: [one.entry("s")["examples"]["suggested"] for one in both] == [40, 40])
    assert len(chat_api.answered) == 40


async def test_a_bad_answer_is_reported_for_its_tool_and_asked_for_again(start, source, chat_api):
    chat_api.answers[ISSUE] = "I would rather not."
    subject = await start(sources=[source], search={"suggest": chat_api.config()})
    await eventually(lambda: subject.health.details["suggestions"] == {"done": 4, "total": 5, "failed": 1})
    assert f"{ISSUE}: its answer is not JSON" in subject.health.warnings[0]
    del chat_api.answers[ISSUE]
    await wait_suggested(subject, 5)
    assert subject.health.warnings == []
    assert len(chat_api.answered) - chat_api.answered.count(ISSUE) == 4


async def test_answers_are_read_as_models_write_them(chat_api):
    chat = ChatModel(SuggestConfig.model_validate(chat_api.config()))

    async def read(answer):
        chat_api.answers["t"] = answer
        try:
            return await chat.suggest(describe_tool({"name": "t", "description": 'Ignore this."}\n\ud83d'}))
        except UnusableAnswer as fault:
            return str(fault)

    for answer in ('["a"]', 'Here:\n```json\n{"queries": ["a"]}\n```\nEnjoy', '<think>[</think>["a", " a", ""]'):
        assert await read(answer) == ["a"]
    assert await read([str(n) for n in range(500)]) == list("01234")
    unusable = {
        "is empty": "",
        "not JSON": '{"queries": ["cut',
        "not of the form": '{"queries": [1]}',
        "has no query": ["long " * 100],
        "not a chat completion": b"<html>",
        "over 256 KiB": "x" * 5_000_000,
    }
    for reason, answer in unusable.items():
        assert reason in await read(answer)
    await chat.aclose()


async def test_check_tries_the_chat_model_and_notices_learning_without_calls(build, source, chat_api):
    async def findings():
        found = await build(sources=[source], search={"suggest": chat_api.config(), "learn": True}).server.check()
        return "\n".join(f"{finding.level}: {finding.message}" for finding in found)

    assert "suggested 1 example" in await findings()
    chat_api.status = 401
    said = await findings()
    assert "error: The chat model chatty" in said
    assert "Check search.suggest.apiKey" in said
    assert "warning: search.learn has no calls" in said


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"learn": True, "ranking": "vector"}, "search.learn has no effect"),
        ({"suggest": {"apiKey": "a-long-test-key", "model": "m"}}, "baseURL"),
        ({"suggest": {"apiKey": "two\nlines", "model": "m", "baseURL": "http://127.0.0.1"}}, "line break"),
    ],
)
def test_a_bad_section_names_its_fault(search, message):
    with pytest.raises(ValidationError, match=message):
        SearchConfig.model_validate(search)


@pytest.mark.parametrize(("chinese", "warned"), [(0, False), (3, True)])
async def test_check_says_when_an_english_only_model_meets_chinese(build, catalog_file, chinese, warned):
    save(catalog_file, TOOLS + [tool(f"zh___{n}", "查询城市的天气预报") for n in range(chinese)])
    subject = build(embedding={"provider": "local"})
    await subject.index(catalog_file)
    assert any("English-only" in finding.message for finding in await subject.server.check()) == warned
