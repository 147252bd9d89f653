"""Scoring a ranking against labelled queries."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from sidecar.embeddings import EmbeddingError
from sidecar.servers.tool_search.catalog.view import Catalog
from sidecar.servers.tool_search.queries import LabelledQuery
from sidecar.servers.tool_search.search.finder import Finder, Found
from sidecar.servers.tool_search.tokens import tokens_in, tokens_of
from sidecar.text import counted

DEPTH = 10
_AT_ONCE = 10
_RETRY_SECONDS = (0.1, 0.5, 2, 5)


@dataclass(frozen=True)
class Answer:
    query: LabelledQuery
    names: Sequence[str]  # Best first.
    tokens: int

    @property
    def ndcg(self) -> float:
        places = [self.names.index(name) for name in self.query.relevant if name in self.names[:DEPTH]]
        return _gain(places) / _gain(range(min(len(self.query.relevant), DEPTH)))

    def recall(self, depth: int) -> float:
        return len(set(self.names[:depth]) & set(self.query.relevant)) / len(self.query.relevant)


@dataclass(frozen=True)
class Evaluation:
    tools: int
    catalog_tokens: int
    warnings: Sequence[str]
    answers: dict[str, list[Answer]]  # By ranking.
    configured: str  # The ranking in use.

    def figures(self, ranking: str) -> dict[str, float]:
        """Each from 0 to 1."""
        answers = self.answers[ranking]
        return {
            "ndcg@10": fmean(one.ndcg for one in answers),
            "recall@5": fmean(one.recall(5) for one in answers),
            "recall@10": fmean(one.recall(10) for one in answers),
            "hit@1": fmean(one.recall(1) > 0 for one in answers),
            "tokensSaved": 1 - fmean(one.tokens for one in answers) / self.catalog_tokens if self.catalog_tokens else 0,
        }

    def misses(self, count: int) -> list[Answer]:
        """The worst answers of the ranking in use."""
        return sorted((one for one in self.answers[self.configured] if one.ndcg < 0.999), key=lambda one: one.ndcg)[
            :count
        ]


async def evaluate(
    catalog: Catalog,
    finder: Finder,
    queries: Sequence[LabelledQuery],
    configured: str,
    progress: Callable[[int, int], None],
) -> Evaluation:
    answers: dict[str, list[Answer]] = {"vector": [], "hybrid": []}
    for start in range(0, len(queries), _AT_ONCE):
        progress(start, len(queries))
        some = queries[start : start + _AT_ONCE]
        for ranking, find in (("hybrid", partial(finder.hybrid, patient=True)), ("vector", finder.by_vector)):
            for query, found in zip(some, await _ask(find, some), strict=True):
                entries = [match.entry for match in found.matches]
                answers[ranking].append(Answer(query, [entry.name for entry in entries], tokens_of(entries)))
    progress(len(queries), len(queries))
    return Evaluation(catalog.size, tokens_in(catalog, None), list(_warnings(catalog, queries)), answers, configured)


def _warnings(catalog: Catalog, queries: Sequence[LabelledQuery]) -> Iterator[str]:
    if unknown := sorted({name for query in queries for name in query.relevant if not catalog.has(name)}):
        yield f"The catalog lacks {counted(len(unknown), 'relevant tool')}, such as {unknown[0]}. Each is a miss."
    examples = {text for example in catalog.examples.values() for text in example.queries}
    if seen := sum(query.text in examples for query in queries):
        yield f"{seen:,} of these queries are also in search.examples, which flatters hybrid. Measure with others."
    if catalog.other_models:
        yield catalog.other_models_warning()


async def _ask(find: Callable[[str, int, None], Awaitable[Found]], queries: Sequence[LabelledQuery]) -> list[Found]:
    """Queries are never retried while serving, but a long run must outlast a rate limit."""
    for seconds in _RETRY_SECONDS:
        with suppress(EmbeddingError):
            return await asyncio.gather(*(find(query.text, DEPTH, None) for query in queries))
        await asyncio.sleep(seconds)
    return await asyncio.gather(*(find(query.text, DEPTH, None) for query in queries))


def _gain(places: Sequence[int]) -> float:
    return sum(1 / math.log2(place + 2) for place in places)
