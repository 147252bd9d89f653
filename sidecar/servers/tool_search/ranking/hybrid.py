"""Hybrid ranking: meaning and keywords, in one score. docs/ranking.md gives the reasons for each part.

Every tool gets a first score, and the best of them a closer look.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.embeddings import Vector
from sidecar.servers.tool_search.ranking.clauses import read_query
from sidecar.servers.tool_search.ranking.keywords import KeywordIndex, Postings
from sidecar.servers.tool_search.ranking.names import NameIndex

Mask = NDArray[np.bool_]
_Scores = NDArray[np.floating]

# Weights are in standard deviations of the cosine over the catalog, which is why they fit any model.
_KEYWORD_WEIGHT = 0.28
_NAME_WEIGHT = 3.0  # For a query that has every word of a tool's name.
_CLAUSE_EMPHASIS, _CLAUSE_WEIGHT = 2.0, 0.5
_SHORTLIST = 128  # More than any topK, so that the order never depends on topK.
_BLOCK = 32  # Rows. Few enough for OpenBLAS's small-matrix kernel, at 16 queries of 1,024 dimensions.
_TIE = 1e-4  # Closer scores are equal: the last bits differ between processors, and with the size of a batch.


class Question(NamedTuple):
    text: str
    vector: Vector | None  # None ranks by keyword only.
    limit: int
    allowed: Mask | None


class Ranked(NamedTuple):
    row: int
    semantic: float
    keyword: float
    name: float  # What lifts a tool that the query names exactly above the rest.


class HybridIndex:
    """Rows must be in a fixed order, since ties go to the first. `nudges` are added to their rows' vectors."""

    def __init__(
        self,
        names: Sequence[str],
        bags: Sequence[bytes],
        vectors: Vector,
        comparable: Mask,
        nudges: Mapping[int, Vector],
    ) -> None:
        self.names = NameIndex(names)
        self.cells = vectors.size
        self._keywords = KeywordIndex(bags)
        self._vectors = vectors
        self._comparable, self._incomparable = int(comparable.sum()), np.flatnonzero(~comparable)
        self._averaging = (comparable / max(self._comparable, 1)).astype(np.float32)
        # Where a row's vector cannot be used, its keywords speak for its meaning too.
        self._amends = None if comparable.all() else np.where(comparable, 1, 2).astype(np.float32)
        self._nudged_rows = np.array(list(nudges), np.intp)
        self._nudged = vectors[self._nudged_rows] + np.array(list(nudges.values()), np.float32).reshape(
            -1, vectors.shape[1]
        )
        self._nudged /= np.linalg.norm(self._nudged, axis=1, keepdims=True) + 1e-12

    def rank(self, questions: Sequence[Question]) -> list[list[Ranked]]:
        """A large matrix is read once for all the questions."""
        vectors = [one.vector for one in questions if one.vector is not None and self._comparable]
        cosines = iter(self._cosines(vectors))
        return [
            self._rank(one, self._standardise(next(cosines)) if one.vector is not None and self._comparable else None)
            for one in questions
        ]

    def _cosines(self, vectors: list[Vector]) -> Sequence[Vector]:
        if len(vectors) < 2:
            cosines = [self._vectors @ vector for vector in vectors]
        else:
            cosines = list(_products(np.array(vectors), self._vectors))
        if len(self._nudged):
            for row, vector in zip(cosines, vectors, strict=True):
                row[self._nudged_rows] = self._nudged @ vector
        return cosines

    def _standardise(self, cosines: Vector) -> Vector:
        """A row that cannot be compared counts as average."""
        cosines -= cosines @ self._averaging
        cosines[self._incomparable] = 0
        cosines *= 1 / max(math.sqrt(float(cosines @ cosines) / self._comparable), 1e-3)
        return cosines

    def _rank(self, question: Question, semantic: Vector | None) -> list[Ranked]:
        size, allowed = len(self._vectors), question.allowed
        keys, clauses = read_query(question.text)
        postings = self._keywords.postings(keys)
        in_text = sum(postings.counts[: postings.text_keys])

        if semantic is not None and self._amends is not None:
            postings = postings._replace(scores=postings.scores.copy())
            postings.scores[:in_text] *= self._amends[postings.rows[:in_text]]
        first = np.bincount(postings.rows[:in_text], postings.scores[:in_text], size).astype(np.float32)
        first *= _KEYWORD_WEIGHT
        if semantic is not None:
            first += semantic
        if allowed is not None:
            first[~allowed] = -np.inf
        named = {row: n for row, n in self.names.rows(question.text).items() if allowed is None or allowed[row]}
        if named:
            first[list(named)] = [1e6 * closeness for closeness in named.values()]
        # Without a vector, a tool that shares no word with the query is no answer at all.
        rows = _shortlist(first, floor=1e-9 if semantic is None else -1e9)
        if not len(rows):
            return []

        meaning = np.zeros(len(rows)) if semantic is None else semantic[rows]
        total = _look_closer(meaning, _table(postings, rows, size), postings.keys, postings.text_keys, clauses)
        lift = np.zeros(len(rows))
        if named:
            lift = np.array([named.get(row, 0) for row in rows.tolist()]) * (math.ceil(np.ptp(total)) + 1)
        best = _best_first(total + lift)[: question.limit]
        return list(map(Ranked, *(part[best].tolist() for part in (rows, meaning, total - meaning, lift))))


def _products(queries: Vector, vectors: Vector) -> Vector:
    """`queries @ vectors.T`, in blocks. BLAS would first copy a large matrix, which takes longer than the product."""
    blocks, dimensions = len(vectors) // _BLOCK, vectors.shape[1]
    whole = blocks * _BLOCK
    stacked = queries @ vectors[:whole].reshape(blocks, _BLOCK, dimensions).transpose(0, 2, 1)
    return np.hstack([stacked.transpose(1, 0, 2).reshape(len(queries), whole), queries @ vectors[whole:].T])


def _best_first(scores: _Scores) -> NDArray[np.intp]:
    """Ties keep their order. Rounding would not do: it splits the equal scores that straddle a step."""
    order = (-scores).argsort(kind="stable")
    descending = scores[order]
    places = np.zeros(len(order), np.intp)
    places[order[1:]] = (descending[:-1] - descending[1:] > _TIE).cumsum()
    return places.argsort(kind="stable")


def _shortlist(scores: Vector, floor: float) -> NDArray[np.intp]:
    """The best rows, in row order."""
    if len(scores) > _SHORTLIST:
        floor = max(floor, float(np.partition(scores, -_SHORTLIST)[-_SHORTLIST]) - _TIE)
    rows = (scores >= floor).nonzero()[0]
    if len(rows) > _SHORTLIST:
        rows = np.sort(rows[_best_first(scores[rows])[:_SHORTLIST]])
    return rows


def _table(postings: Postings, rows: NDArray[np.intp], size: int) -> _Scores:
    """Each key's score for each of these rows."""
    width = len(rows) + 1  # The first column takes every other row.
    columns = np.zeros(size, np.uint8)
    columns[rows] = np.arange(1, width)
    table = np.zeros(len(postings.keys) * width, np.float32)
    table[np.arange(0, len(table), width).repeat(postings.counts) + columns.take(postings.rows)] = postings.scores
    return table.reshape(-1, width)[:, 1:]


def _look_closer(meaning: _Scores, table: _Scores, keys: list[int], text_keys: int, clauses: list[set[int]]) -> _Scores:
    """Reward a name that the query covers, and the best tool for each clause."""
    flags = b"\1" * len(keys) + b"".join([bytes(map(clause.__contains__, keys)) for clause in clauses])
    has = np.frombuffer(flags, np.uint8).astype(np.float32).reshape(1 + len(clauses), len(keys))
    keyword = has[:, :text_keys] @ table[:text_keys]
    coverage = has[:, text_keys:] @ table[text_keys:]
    keyword[1:] *= _CLAUSE_EMPHASIS  # A clause has fewer words, set against the meaning of the whole query.
    scores: _Scores = meaning + _KEYWORD_WEIGHT * keyword + _NAME_WEIGHT * coverage * coverage
    whole: _Scores = scores[0]
    if not clauses:
        return whole
    # Each clause's scores are stretched so that its best tool draws level with the best for the whole query.
    scores = scores - min(float(meaning.min()), 0)
    tops = scores.max(axis=1, keepdims=True) + 1e-6
    stretched: _Scores = (scores * (tops[0] / tops)).max(axis=0)
    whole += _CLAUSE_WEIGHT * (stretched - scores[0])
    return whole
