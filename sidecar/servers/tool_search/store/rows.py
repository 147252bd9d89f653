"""The stored format. Rows outlive releases: a later format may add keys to the stamp, but never change these."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

FORMAT = 1
STAMP_KEY = "mcp-sidecar/row"  # Under the definition's `_meta`.
MAX_METADATA_BYTES = 65_536  # A Milvus server refuses more in a JSON field.

Row = dict[str, Any]
RowId = str | int


@dataclass(frozen=True, slots=True)
class Origin:
    """Whose a row is."""

    owner: str
    source: str
    server: str = ""  # Which one, for a source that stands for several servers.

    @property
    def label(self) -> str:
        return f"{self.source}/{self.server}" if self.server else self.source


@dataclass(frozen=True, slots=True)
class Stamp:
    """Our bookkeeping on a row."""

    origin: Origin
    configured: bool  # Its source was in `sources`, so it is hidden once that source no longer is.
    model: str
    text: str  # The hash of the text that was embedded.


def row_id(name: str) -> str:
    return digest(name.encode())


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def definition_digest(definition: Mapping[str, Any]) -> str:
    return digest(orjson.dumps(definition, option=orjson.OPT_SORT_KEYS))


def stamped(definition: Mapping[str, Any], stamp: Stamp) -> dict[str, Any]:
    """A row's `metadata`."""
    written = {
        "format": FORMAT,
        "owner": stamp.origin.owner,
        "source": stamp.origin.source,
        "server": stamp.origin.server,
        "configured": stamp.configured,
        "model": stamp.model,
        "text": stamp.text,
    }
    meta = definition.get("_meta")
    return {**definition, "_meta": {**(meta if isinstance(meta, dict) else {}), STAMP_KEY: written}}


def unstamped(metadata: dict[str, Any]) -> dict[str, Any]:
    meta = metadata.get("_meta")
    if not isinstance(meta, dict) or STAMP_KEY not in meta:
        return metadata
    definition = {**metadata, "_meta": {key: value for key, value in meta.items() if key != STAMP_KEY}}
    if not definition["_meta"]:
        del definition["_meta"]
    return definition


def read_row(row: Row) -> tuple[dict[str, Any], Stamp | None]:
    """The definition that a caller gets, and the stamp if the row has one. Anyone may have written it."""
    metadata = row.get("metadata")
    if isinstance(metadata, str):
        try:
            metadata = orjson.loads(metadata)
        except orjson.JSONDecodeError:
            metadata = None
    if not metadata or not isinstance(metadata, dict):
        return {"name": str(row["id"]), "description": row.get("content") or ""}, None
    definition = unstamped(metadata)
    stamp = None if definition is metadata else _read_stamp(metadata["_meta"][STAMP_KEY])
    if not definition.get("name") or not isinstance(definition["name"], str):
        definition = {**definition, "name": str(row["id"])}
    return definition, stamp


def _read_stamp(written: Any) -> Stamp | None:
    try:
        owner, source, server, model = (sys.intern(written[key]) for key in ("owner", "source", "server", "model"))
        return Stamp(Origin(owner, source, server), bool(written["configured"]), model, str(written["text"]))
    except (KeyError, TypeError):
        return None
