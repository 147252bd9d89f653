"""Reading the collection into memory, and reading again only what changed."""

import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import numpy as np

from sidecar.embeddings import Vector
from sidecar.servers.tool_search.background import Background, paced
from sidecar.servers.tool_search.catalog.entry import Entry, read_entry, version_of
from sidecar.servers.tool_search.store.collection import Collection
from sidecar.servers.tool_search.store.layout import Layout
from sidecar.servers.tool_search.store.rows import Row, RowId

# How much of each row is held: `everything` adds keywords and vectors to `definitions`.
Detail = Literal["names", "definitions", "everything"]

# Milvus cannot say what changed. Each read compares the text of every row; in a larger collection, the `created_at`
# of every row and the text of some. It compares only a few vectors. Those that it leaves out come in rotation.
_COMPARED_WHOLE, _COMPARED_TEXTS, _COMPARED_VECTORS = 25_000, 5000, 128


@dataclass(frozen=True, eq=False)
class Copy:
    """What the collection held. It does not depend on the rest of the config, so a reload can take it over."""

    layout: Layout
    detail: Detail
    entries: Sequence[Entry]  # By name, then id: the same order on every replica.
    rows: dict[RowId, int]
    vectors: Vector  # A row for each entry, of length 1 or 0. No rows, short of `everything`.


class Reader:
    def __init__(self, collection: Collection, background: Background) -> None:
        self._collection, self._thread = collection, background.thread
        self._reads = 0

    async def read(self, old: Copy | None, detail: Detail, most: int) -> Copy:
        """Return `old` itself if nothing changed. Of more than `most` rows only the names are held."""
        layout = await self._collection.describe()
        if await self._collection.count() > most:
            detail = "names"
        if old and (old.layout, old.detail) != (layout, detail):
            old = None
        found: dict[RowId, Entry] = {}
        changed = 0
        self._reads += 1
        pages: AsyncIterator[Sequence[Row]] = self._collection.scan(layout.text_fields)
        if old and len(old.entries) > _COMPARED_WHOLE:
            pages = self._collection.fetch(await self._suspects(old, found), layout.text_fields)
        async for page in pages:
            changed += await self._thread(_take_page, page, old, detail, found)
        trusted = old if old and await self._vectors_hold(old, found) else None
        if trusted and not changed and len(found) == len(trusted.entries):
            return trusted
        copy, missing = await self._thread(_assemble, layout, detail, found, trusted)
        async for rows in self._collection.fetch(missing, ["id", "vector"]):
            await self._thread(_take_vectors, rows, copy)
        return copy

    async def _suspects(self, old: Copy, found: dict[RowId, Entry]) -> list[RowId]:
        """Put the rows that look unchanged in `found`, and return the ids of the rest."""
        suspects: list[RowId] = []
        due = self._due(old, _COMPARED_TEXTS)

        def sift(page: Sequence[Row]) -> None:
            for row in paced(page):
                at = old.rows.get(row["id"])
                if at is None or at in due or old.entries[at].created_at != row.get("created_at"):
                    suspects.append(row["id"])
                else:
                    found[row["id"]] = old.entries[at]

        async for page in self._collection.scan([name for name in ("id", "created_at") if name in old.layout.fields]):
            await self._thread(sift, page)
        return suspects

    def _due(self, old: Copy, count: int) -> range:
        start = self._reads % math.ceil(len(old.entries) / count) * count
        return range(start, min(start + count, len(old.entries)))

    async def _vectors_hold(self, old: Copy, found: dict[RowId, Entry]) -> bool:
        """Whoever rewrote one vector and nothing else has probably rewritten them all."""
        if not len(old.vectors):
            return True
        due = [old.entries[row] for row in self._due(old, _COMPARED_VECTORS)]
        ids = [entry.id for entry in due if found.get(entry.id) is entry]
        async for rows in self._collection.fetch(ids, ["id", "vector"]):
            held = old.vectors[[old.rows[row["id"]] for row in rows]]
            if rows and not np.allclose(held, unit_vectors(rows), atol=1e-6):
                return False
        return True


def unit_vectors(rows: Sequence[Row]) -> Vector:
    """A vector that has no direction, or is not finite, becomes zero."""
    with np.errstate(all="ignore"):
        vectors = np.array([row["vector"] for row in rows], np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[~np.isfinite(vectors).all(axis=1)] = 0
    return vectors.astype(np.float32)


def _take_page(page: Sequence[Row], old: Copy | None, detail: Detail, found: dict[RowId, Entry]) -> int:
    changed = 0
    for row in paced(page):
        version = version_of(row)
        entry = old.entries[old.rows[row["id"]]] if old and row["id"] in old.rows else None
        if entry is None or entry.version != version:
            entry = read_entry(row, version, definition=detail != "names", bag=detail == "everything")
            changed += 1
        found[entry.id] = entry
    return changed


def _assemble(layout: Layout, detail: Detail, found: dict[RowId, Entry], old: Copy | None) -> tuple[Copy, list[RowId]]:
    """The new copy, and the ids whose vectors it still lacks."""
    entries = sorted(found.values(), key=attrgetter("id"))
    entries.sort(key=attrgetter("name"))
    vectors = np.zeros((len(entries) if detail == "everything" else 0, layout.dimensions), np.float32)
    rows: dict[RowId, int] = {}
    missing = []
    for row, entry in paced(enumerate(entries)):
        rows[entry.id] = row
        if detail != "everything":
            continue
        if old and entry.id in old.rows and old.entries[was := old.rows[entry.id]] is entry:
            # A memoryview keeps the interpreter's lock, which numpy would give up and wait for on every row.
            vectors[row].data[:] = old.vectors[was].data
        else:
            missing.append(entry.id)
    return Copy(layout, detail, entries, rows, vectors), missing


def _take_vectors(rows: list[Row], copy: Copy) -> None:
    if rows := [row for row in rows if row.get("vector") is not None]:
        copy.vectors[[copy.rows[row["id"]] for row in rows]] = unit_vectors(rows)
