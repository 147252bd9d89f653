"""The JSON-RPC envelope: bytes to requests, and results to bytes."""

import codecs
from dataclasses import dataclass
from typing import Any

import orjson

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
SERVER_ERROR = -32000

RequestId = str | int | float | None


class Unparsable(Exception):
    """The body is not JSON that we will read."""


@dataclass(slots=True)
class Request:
    id: RequestId
    method: str
    params: dict[str, Any] | None


@dataclass(slots=True)
class Malformed:
    """JSON that is no JSON-RPC message. It is owed an error."""

    id: RequestId
    reason: str


@dataclass(slots=True)
class Envelope:
    """The messages of one body that are owed a reply. Notifications and responses are accepted and dropped."""

    messages: list[Request | Malformed]
    is_batch: bool = False


def parse(body: bytes, max_depth: int) -> Envelope:
    too_deep = f"The request is nested more than {max_depth} deep (limits.maxBodyDepth)."
    try:
        data = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise Unparsable(too_deep) from None
        raise Unparsable(f"Parse error: the body is not JSON ({error.msg}, at character {error.pos}).") from None
    if body.count(b"{") + body.count(b"[") > max_depth and _deeper_than(data, max_depth):
        raise Unparsable(too_deep)
    is_batch = isinstance(data, list) and bool(data)
    return Envelope([message for item in (data if is_batch else [data]) if (message := _message(item))], is_batch)


def _deeper_than(data: Any, depth: int) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(depth):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _message(item: Any) -> Request | Malformed | None:
    if not isinstance(item, dict):
        return Malformed(None, "a message must be a JSON object")
    request_id, method, params = item.get("id"), item.get("method"), item.get("params")
    if type(request_id) not in (str, int, float):
        request_id = None
    if item.get("jsonrpc") != "2.0":
        return Malformed(request_id, 'jsonrpc must be "2.0"')
    if method is None and ("result" in item or "error" in item):
        return None  # A client's answer to one of Higress's pings.
    if not isinstance(method, str):
        return Malformed(request_id, "method must be a string")
    if params is not None and not isinstance(params, dict):
        return Malformed(request_id, "params must be an object")
    if "id" not in item:
        return None
    return (
        Malformed(None, "id must be a string or a number")
        if request_id is None
        else Request(request_id, method, params)
    )


def result(request_id: RequestId, serialised: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (orjson.dumps(request_id), serialised)


def error(request_id: RequestId, code: int, message: str, data: Any = None) -> bytes:
    details = {"code": code, "message": message.encode(errors="replace").decode()}
    return orjson.dumps(
        {"jsonrpc": "2.0", "id": request_id, "error": details if data is None else details | {"data": data}}
    )


def join(envelope: Envelope, replies: list[bytes]) -> bytes:
    """The whole answer to an envelope: empty if none is owed."""
    return b"[%b]" % b",".join(replies) if envelope.is_batch and replies else b"".join(replies)


def fail_all(envelope: Envelope, reason: str) -> bytes:
    return join(envelope, [error(message.id, SERVER_ERROR, reason) for message in envelope.messages])
