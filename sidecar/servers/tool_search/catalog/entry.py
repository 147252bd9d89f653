"""One row, as it is held in memory."""

import json
from dataclasses import dataclass
from typing import Any

import orjson

from sidecar.servers.tool_search.ranking.keywords import tool_bag
from sidecar.servers.tool_search.ranking.text import description_of, parameter_text
from sidecar.servers.tool_search.store.rows import Row, RowId, Stamp, definition_digest, read_row

_KEYWORD_CHARS = 8192  # Of each field.


@dataclass(frozen=True, slots=True)
class Entry:
    id: RowId
    name: str
    stamp: Stamp | None = None
    digest: str = ""  # Of the definition, if the row has a stamp.
    version: int = 0  # See `version_of`.
    created_at: int | None = None
    size: int = 0  # Of the definition, in bytes.
    definition: bytes = b""  # Ready to go into a reply. Empty above the in-memory limit.
    bag: bytes = b""  # Its keywords.


def version_of(row: Row) -> int:
    """Changes with anything but the vector. Other writers need not touch `created_at`, or even have it."""
    return hash((row.get("content"), _serialise(row.get("metadata")), row.get("created_at")))


def read_entry(row: Row, version: int = 0, *, definition: bool = True, bag: bool = False) -> Entry:
    tool, stamp = read_row(row)
    name, words = tool["name"], b""
    if bag:
        description = description_of(tool) or row.get("content") or ""
        words = tool_bag(name, description[:_KEYWORD_CHARS], parameter_text(tool)[:_KEYWORD_CHARS])
    written = _serialise(tool)
    # orjson's result may keep a buffer several times its length, so what is held is a copy.
    held = bytes(memoryview(written)) if definition else b""
    digest = definition_digest(tool) if stamp else ""
    return Entry(row["id"], name, stamp, digest, version, row.get("created_at"), len(written), held, words)


def _serialise(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # It reads deeper nesting than it writes.
        return json.dumps(value, separators=(",", ":")).encode()
