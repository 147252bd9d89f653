"""BM25 over weighted fields."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from sidecar.servers.tool_search.ranking.terms import terms

Scores = NDArray[np.float32]

NAME, DESCRIPTION, PARAMETERS, EXAMPLES = 2.0, 1.0, 0.3, 0.3
_K1, _B = 1.2, 0.75
# A term is known by its hash, so there is no vocabulary to grow. Hashes never leave the process.
_POSTING = np.dtype([("term", np.int64), ("weight", np.float32)])


def bag(*fields: tuple[str, float]) -> bytes:
    """The weighted terms of some texts, packed. Two bags joined are the bag of both."""
    weights: dict[str, float] = {}
    for text, weight in fields:
        for term in terms(text):
            weights[term] = weights.get(term, 0) + weight
    return np.array([(hash(term), weight) for term, weight in weights.items()], _POSTING).tobytes()


class KeywordIndex:
    def __init__(self, bags: Sequence[bytes]) -> None:
        self._size = len(bags)
        postings = np.frombuffer(b"".join(bags), _POSTING)
        rows = np.repeat(np.arange(self._size, dtype=np.int32), [len(one) // _POSTING.itemsize for one in bags])
        lengths = np.bincount(rows, postings["weight"], self._size)

        order = np.argsort(postings["term"], kind="stable")
        hashes, rows = postings["term"][order], rows[order]
        first = np.ones(len(rows), bool)
        first[1:] = (hashes[1:] != hashes[:-1]) | (rows[1:] != rows[:-1])
        weights = np.bincount(np.cumsum(first) - 1, postings["weight"][order])
        self._rows = rows[first]
        known, starts, counts = np.unique(hashes[first], return_index=True, return_counts=True)
        self._starts = [*starts.tolist(), len(self._rows)]
        self._positions = dict(zip(known.tolist(), range(len(known)), strict=True))

        tools = int(np.count_nonzero(lengths)) or 1
        rarity = np.log1p((tools - counts + 0.5) / (counts + 0.5))
        damping = _K1 * (1 - _B + _B * lengths / (lengths.sum() / tools or 1))
        saturated = weights * (_K1 + 1) / (weights + damping[self._rows])
        self._scores = (np.repeat(rarity, counts) * saturated).astype(np.float32)

    def scores(self, query_terms: Iterable[str]) -> Scores:
        """A term counts once, however often the query has it."""
        spans = [
            slice(self._starts[position], self._starts[position + 1])
            for term in dict.fromkeys(query_terms)
            if (position := self._positions.get(hash(term))) is not None
        ]
        if not spans:
            return np.zeros(self._size, np.float32)
        rows = np.concatenate([self._rows[span] for span in spans])
        weights = np.concatenate([self._scores[span] for span in spans])
        return np.bincount(rows, weights, self._size).astype(np.float32)
