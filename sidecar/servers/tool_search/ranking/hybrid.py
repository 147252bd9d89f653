"""Hybrid ranking: meaning and keywords, in one score."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.embeddings import Vector
from sidecar.servers.tool_search.ranking.keywords import KeywordIndex
from sidecar.servers.tool_search.ranking.names import NameIndex
from sidecar.servers.tool_search.ranking.terms import terms

Mask = NDArray[np.bool_]

_KEYWORD_WEIGHT = 0.35


class Question(NamedTuple):
    text: str
    vector: Vector | None  # None ranks by keyword only.
    limit: int
    allowed: Mask | None


class Ranked(NamedTuple):
    row: int
    score: float
    parts: Mapping[str, float]


class HybridIndex:
    def __init__(
        self,
        names: Sequence[str],
        bags: Sequence[bytes],
        vectors: Vector,
        comparable: Mask,
        nudges: Mapping[int, Vector],
    ) -> None:
        self._keywords = KeywordIndex(bags)
        self._vectors = vectors
        self._incomparable = np.flatnonzero(~comparable)
        self._comparable = int(comparable.sum())
        self.names = NameIndex(names)
        self.cells = vectors.size

    def rank(self, questions: Sequence[Question]) -> list[list[Ranked]]:
        return [self._rank(question) for question in questions]

    def _rank(self, question: Question) -> list[Ranked]:
        keyword = self._keywords.scores(terms(question.text)) * _KEYWORD_WEIGHT
        semantic = np.zeros_like(keyword)
        if question.vector is not None and self._comparable:
            semantic = self._vectors @ question.vector
            semantic = (semantic - semantic.mean()) / (semantic.std() + 1e-6)
            semantic[self._incomparable] = 0
        total = semantic + keyword
        rows = [
            r for r in np.argsort(-total, kind="stable").tolist() if question.allowed is None or question.allowed[r]
        ]
        return [
            Ranked(r, float(total[r]), {"semantic": float(semantic[r]), "keyword": float(keyword[r])})
            for r in rows[: question.limit]
        ]
