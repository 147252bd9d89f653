"""One search: embed the query, then rank in memory or ask Milvus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sidecar.embeddings import EmbeddingError, Vector
from sidecar.errors import Fault
from sidecar.servers import ToolFilter
from sidecar.servers.tool_search.background import Background, paced
from sidecar.servers.tool_search.catalog.copy import unit_vectors
from sidecar.servers.tool_search.catalog.entry import Entry, read_entry
from sidecar.servers.tool_search.catalog.replica import Replica
from sidecar.servers.tool_search.catalog.view import Catalog, build_index
from sidecar.servers.tool_search.ranking.hybrid import Mask, Question, Ranked
from sidecar.servers.tool_search.search.outage import QueryEmbedder
from sidecar.servers.tool_search.search.ranker import Ranker
from sidecar.servers.tool_search.search.remote import nearest_rows
from sidecar.servers.tool_search.store.rows import Row

_CANDIDATES = 200


class Match(NamedTuple):
    entry: Entry
    semantic: float
    keyword: float | None = None
    name: float | None = None

    @property
    def parts(self) -> dict[str, float]:
        parts = {"semantic": self.semantic, "keyword": self.keyword, "name": self.name or None}
        return {label: part for label, part in parts.items() if part is not None}


@dataclass(frozen=True, slots=True)
class Found:
    matches: Sequence[Match]
    degraded: Mapping[str, str]  # For each backend that the search did without, a sentence.


class Finder:
    def __init__(self, replica: Replica, embedder: QueryEmbedder, background: Background) -> None:
        self._replica, self._embedder, self._thread = replica, embedder, background.thread
        self._ranker = Ranker(background)
        self.dimensions: int | None = None  # Of the last query's vector.

    async def hybrid(self, query: str, limit: int, tool_filter: ToolFilter | None, *, patient: bool = False) -> Found:
        """A `patient` search waits for the embedding API, and fails with it."""
        catalog = self._replica.catalog or await self._replica.current()
        if catalog.index is None:
            return await self._from_candidates(catalog, query, limit, tool_filter)
        vector, degraded = None, {}
        if catalog.has_vectors:
            try:
                vector = await (self._embedder.patiently if patient else self._embedder.promptly)(query)
                self._check_fit(catalog, vector)
            except EmbeddingError as error:
                if patient:
                    raise
                degraded["embedding"] = f"Ranked by keyword only. {error}"
        if self._replica.fault:
            degraded["milvus"] = f"Answered from the last copy of the collection. {self._replica.fault}"
        everything = tool_filter is None and catalog.size == len(catalog.entries)
        allowed = None if everything else await self._allowed(catalog, tool_filter)
        ranked = await self._ranker.rank(catalog.index, Question(query, vector, limit, allowed))
        return Found(_matches(catalog.entries, ranked), degraded)

    async def by_vector(self, query: str, limit: int, tool_filter: ToolFilter | None) -> Found:
        """As Higress does it."""
        catalog = await self._replica.current()
        _, rows = await self._ask_milvus(catalog, query, limit, tool_filter, with_vectors=False)
        scores = np.nan_to_num([row["score"] for row in rows]).tolist()
        return Found([Match(read_entry(row), score) for row, score in zip(rows, scores, strict=True)], {})

    async def _from_candidates(self, catalog: Catalog, query: str, limit: int, tool_filter: ToolFilter | None) -> Found:
        vector, rows = await self._ask_milvus(catalog, query, _CANDIDATES, tool_filter, with_vectors=True)
        allowed, fields = await self._allowed(catalog, tool_filter), [*catalog.copy.layout.text_fields, "vector"]
        named = {catalog.entries[row].id for row in catalog.names.rows(query) if allowed[row]}
        async for more in self._replica.collection.fetch(list(named - {row["id"] for row in rows}), fields):
            rows += more
        matches = await self._thread(_score_again, catalog, rows, Question(query, vector, limit, None))
        return Found([one for one in matches if tool_filter is None or tool_filter.allows(one.entry.name)], {})

    async def _ask_milvus(
        self, catalog: Catalog, query: str, limit: int, tool_filter: ToolFilter | None, *, with_vectors: bool
    ) -> tuple[Vector, list[Row]]:
        vector = await self._embedder.patiently(query)
        self._check_fit(catalog, vector)
        if catalog.other_models and not catalog.has_vectors:
            raise Fault(catalog.other_models_warning())
        allowed = await self._allowed(catalog, tool_filter)
        collection = self._replica.collection
        try:
            rows = await nearest_rows(
                collection, catalog, vector, limit, tool_filter, allowed, with_vectors=with_vectors
            )
        except Fault as fault:
            self._replica.doubt(fault)
            raise
        return vector, rows

    async def _allowed(self, catalog: Catalog, tool_filter: ToolFilter | None) -> Mask:
        known = catalog.known_allowed(tool_filter)
        return await self._thread(catalog.allowed, tool_filter) if known is None else known

    def _check_fit(self, catalog: Catalog, vector: Vector) -> None:
        self.dimensions = len(vector)
        if mismatch := catalog.copy.layout.mismatch(len(vector)):
            raise Fault(mismatch)


def _score_again(catalog: Catalog, rows: list[Row], question: Question) -> list[Match]:
    if not rows:
        return []
    pairs = sorted(
        ((read_entry(row, bag=True), row) for row in paced(rows)), key=lambda pair: (pair[0].name, pair[0].id)
    )
    entries = [entry for entry, _ in pairs]
    comparable = np.array([catalog.lens.compares(entry.stamp) for entry in entries])
    vectors = unit_vectors([row for _, row in pairs])
    index = build_index(entries, vectors, np.ones_like(comparable), comparable, catalog.examples)
    return _matches(entries, index.rank([question])[0])


def _matches(entries: Sequence[Entry], ranked: Sequence[Ranked]) -> list[Match]:
    return [Match(entries[row], semantic, keyword, name) for row, semantic, keyword, name in ranked]
