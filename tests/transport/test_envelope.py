import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.transport import envelope

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.text(max_size=4) | st.just("2.0"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["jsonrpc", "id", "method", "params"]), inner)
    ),
)


@SEEDED
@given(JSON)
def test_any_json_is_sorted_into_messages_that_can_be_answered(value):
    body = envelope.parse(json.dumps(value).encode(), 100)
    assert len(body.messages) <= (len(value) if body.is_batch else 1)
    replies = json.loads(envelope.fail_all(body, "no") or "[]")
    assert [reply["id"] for reply in (replies if isinstance(replies, list) else [replies])] == [
        m.id for m in body.messages
    ]


@SEEDED
@given(st.text() | st.integers(-(2**63), 2**63), st.text())
def test_a_reply_is_one_line_with_its_requests_id(request_id, method):
    [request] = envelope.parse(
        json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method}).encode(), 100
    ).messages
    reply = envelope.result(request.id, b"{}")
    assert (request.method, json.loads(reply)["id"]) == (method, request_id)
    assert b"\n" not in reply


def test_depth_is_counted_in_structure_and_not_in_text():
    assert envelope.parse(b"[" * 100 + b"]" * 100, 100).is_batch
    assert envelope.parse(json.dumps(["[" * 500, *[[]] * 500]).encode(), 100).is_batch
    for depth in (101, 100_000):
        with pytest.raises(envelope.Unparsable, match="maxBodyDepth"):
            envelope.parse(b"[" * depth + b"]" * depth, 100)
