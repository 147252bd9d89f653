"""The tools that this server offers, and how their arguments are read."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from sidecar.errors import Fault

SEARCH, LIST, CALL = "x_higress_tool_search", "x_higress_tool_list", "x_higress_tool_call"
DEFAULT_TOP_K, MAX_TOP_K = 10, 100

DEFINITIONS: Mapping[str, Mapping[str, Any]] = {
    "search": {
        "name": SEARCH,
        "description": (
            "Find the tools that fit a task, among more than can be listed. Say what you want to do, or give a "
            "tool's name. Returns their definitions, best first."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "The task in plain words, or a tool's name."},
                "topK": {
                    "type": "integer",
                    "description": f"How many tools to return. The default is {DEFAULT_TOP_K}.",
                    "minimum": 1,
                    "maximum": MAX_TOP_K,
                },
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True},
    },
    "list": {
        "name": LIST,
        "description": f"List every tool by name, a page at a time. The list may be very long: prefer {SEARCH}.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "cursor": {"type": "string", "description": "The last page's nextCursor. Leave it out at first."}
            },
        },
        "annotations": {"readOnlyHint": True},
    },
    "call": {
        "name": CALL,
        "description": f"Call a tool that {SEARCH} found, and get its result.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's name, exactly as it was found."},
                "arguments": {"type": "object", "description": "The arguments, as the tool's inputSchema describes."},
            },
            "required": ["name"],
        },
    },
}


def read_query(query: object, max_chars: int) -> str:
    """The first two messages are Higress's."""
    if not isinstance(query, str):
        raise Fault("invalid query argument")
    if not query or query.isspace():
        raise Fault("query cannot be empty")
    if len(query) > max_chars:
        raise Fault(f"query is {len(query):,} characters, and limits.maxQueryChars is {max_chars:,}. Shorten it.")
    return query


def read_top_k(top_k: object) -> int:
    """As in Higress, a fraction is cut, and anything out of range means the default."""
    if isinstance(top_k, int | float) and not isinstance(top_k, bool) and 1 <= top_k < MAX_TOP_K + 1:
        return int(top_k)
    return DEFAULT_TOP_K


def read_call(arguments: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, inner = arguments.get("name"), arguments.get("arguments")
    if not isinstance(name, str) or not name:
        raise Fault(f"invalid name argument. Pass the name of a tool that {SEARCH} found.")
    if isinstance(inner, str):  # Models often write a nested object as a string.
        with suppress(orjson.JSONDecodeError):
            inner = orjson.loads(inner or "{}")
    if not isinstance(inner, dict | None):
        raise Fault("invalid arguments argument. Pass an object that fits the tool's inputSchema.")
    return name, inner or {}
