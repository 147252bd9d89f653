import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.client.results import parse_results

HITS = [
    {"title": "O'Brien's [draft]", "content": 'say "hi" 你好', "spans": [[1, 2], [3]], "seen": None},
    {"name": "t", "inputSchema": {"title": "Input", "properties": {"title": {"title": "Title"}}}, "ok": True},
]
WHOLE = json.dumps({"query": "it's", "results": HITS})
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
TEXT = st.text("a'\"[]{}\\: \n中", max_size=8) | st.sampled_from(["title", "results", "error", "query"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("parts", "queries"),
    [
        ([WHOLE], ["it's"]),
        ([str({"query": "it's", "results": HITS})], ["it's"]),
        ([WHOLE[:40], WHOLE[40:]], ["it's"]),
        (["\ufeff" + json.dumps({"tools": HITS}, indent=2)], []),
        ([json.dumps(HITS)], []),
        ([json.dumps(hit) for hit in HITS], []),
        ([json.dumps({"query": "a", "results": HITS[:1]}), str({"query": "b", "results": HITS[1:]})], ["a", "b"]),
    ],
)
def test_each_shape_gives_the_same_results(parts, queries):
    text, metadata = parse_results(parts)
    assert json.loads(text) == HITS
    assert metadata == {
        "status": "success",
        "queries": queries,
        "query_count": len(queries),
        "total_results": 2,
        "api_request_error": None,
    }


@pytest.mark.parametrize(
    ("part", "shown"),
    [
        ("No matching transcript segments found.", "No matching transcript segments found."),
        ("[1] A page, in prose", "[1] A page, in prose"),
        ('{"results": null, "error": null}', "[]"),
        ("[__import__('os').getpid()]", "[__import__('os').getpid()]"),
    ],
)
def test_a_reply_without_results_is_passed_on(part, shown):
    text, metadata = parse_results([part])
    assert (text, metadata["status"], metadata["total_results"]) == (shown, "success", 0)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (WHOLE[:-5], "cut short"),
        ('{"error": "quota spent", "results": []}', "quota spent"),
        pytest.param('{"a":' * 100_000, "malformed", id="deep"),
    ],
)
def test_a_broken_reply_or_an_error_is_no_success(part, reason):
    text, metadata = parse_results([part])
    assert metadata["status"] == "error"
    assert reason in metadata["api_request_error"]
    assert reason in text


@quick
@given(st.lists(VALUES, max_size=4), st.sampled_from([json.dumps, str]))
def test_any_results_survive_either_quoting(hits, write):
    text, metadata = parse_results([write({"results": hits})])
    assert (json.loads(text), metadata["total_results"]) == (hits, len(hits))


@quick
@given(st.lists(TEXT | VALUES.map(str) | st.just('{"query": "\\ud83d", "tools": ["\\ud83d"]}'), max_size=3))
def test_any_reply_gives_text_and_a_status(parts):
    text, metadata = parse_results(parts)
    assert json.dumps([text, metadata], ensure_ascii=False).encode()
    assert (metadata["status"] == "error") == (metadata["api_request_error"] is not None)
