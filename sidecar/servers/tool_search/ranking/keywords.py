"""An inverted index of three kinds of key: words and pairs of words, scored by BM25, and the words of tools' names."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.servers.tool_search.config import SEPARATOR
from sidecar.servers.tool_search.ranking.terms import terms

_NAME, _DESCRIPTION, _PARAMETERS, _EXAMPLES = 2.0, 1.0, 0.3, 0.3  # What a word counts for in each field.
_PAIR_WEIGHT = 0.4
_K1, _B = 1.2, 0.5

# A key is a hash, so there is no vocabulary to grow. Its last two bits give its kind. Keys never leave the process.
WORD, PAIR, NAME_WORD, KIND = 0, 1, 2, 3
_POSTING = np.dtype([("key", np.int64), ("weight", np.float32)])


def query_keys(found: Sequence[str]) -> list[int]:
    words = _word_keys(found)
    return [*words, *_pair_keys(words), *(key | NAME_WORD for key in words)]


def tool_bag(name: str, description: str, parameters: str) -> bytes:
    """A tool's weighted keys, packed."""
    server, _, own_name = name.partition(SEPARATOR) if SEPARATOR in name else ("", "", name)
    in_name, in_description = _word_keys(terms(own_name)), _word_keys(terms(description))
    return _pack(
        (_word_keys(terms(server)) + in_name, _NAME),
        (in_description, _DESCRIPTION),
        (_word_keys(terms(parameters)), _PARAMETERS),
        (_pair_keys(in_name) + _pair_keys(in_description), 1),
        ([key | NAME_WORD for key in in_name], 1),
    )


def example_bag(queries: Sequence[str]) -> bytes:
    """To be appended to the tool's own bag."""
    return _pack((_word_keys(terms(" ".join(queries))), _EXAMPLES))


class Postings(NamedTuple):
    """The tools that have some keys. For a word of a name, the score is its share of that name, by rarity."""

    keys: list[int]  # Those that any tool has.
    counts: list[int]  # For each key, how many of the rows and scores are its own.
    rows: NDArray[np.int32]
    scores: NDArray[np.float32]


class KeywordIndex:
    def __init__(self, bags: Sequence[bytes]) -> None:
        keys, rows, weights = _merged(bags)
        starts = np.flatnonzero(_changes(keys))
        counts = np.diff(starts, append=len(keys))
        # The last key is greater than any other, so that a binary search always lands on one.
        self._keys = np.append(keys[starts], np.iinfo(np.int64).max)
        self._spans = np.column_stack([np.append(starts, 0), np.append(starts + counts, 0)]).astype(np.int32)
        self._rows = rows
        kinds = (keys & KIND).astype(np.int8)
        del keys

        tools = sum(map(bool, bags)) or 1
        self._scores = np.repeat(np.log1p((tools - counts + 0.5) / (counts + 0.5)).astype(np.float32), counts)
        for kind, factor in ((WORD, 1), (PAIR, _PAIR_WEIGHT)):
            chosen = kinds == kind
            lengths = np.bincount(rows[chosen], weights[chosen], len(bags))
            damping = (_K1 * (1 - _B + _B * lengths / (lengths.sum() / tools or 1))).astype(np.float32)
            self._scores[chosen] *= factor * (_K1 + 1) * weights[chosen] / (weights[chosen] + damping[rows[chosen]])
        chosen = kinds == NAME_WORD
        self._scores[chosen] /= np.bincount(rows[chosen], self._scores[chosen], len(bags))[rows[chosen]]

    def postings(self, keys: list[int]) -> Postings:
        places = self._keys.searchsorted(keys)
        known, counts, rows, scores = [], [], [self._rows[:0]], [self._scores[:0]]
        for key, nearest, (start, end) in zip(
            keys, self._keys[places].tolist(), self._spans[places].tolist(), strict=True
        ):
            if key == nearest:
                known.append(key)
                counts.append(end - start)
                rows.append(self._rows[start:end])
                scores.append(self._scores[start:end])
        return Postings(known, counts, np.concatenate(rows), np.concatenate(scores))


def _word_keys(found: Sequence[str]) -> list[int]:
    return [hash(term) & ~KIND for term in found]


def _pair_keys(words: Sequence[int]) -> list[int]:
    return [hash(pair) & ~KIND | PAIR for pair in pairwise(words)]


def _pack(*fields: tuple[list[int], float]) -> bytes:
    weights: dict[int, float] = {}
    for keys, weight in fields:
        for key in keys:
            weights[key] = weights.get(key, 0) + weight
    return np.array(list(weights.items()), _POSTING).tobytes()


def _merged(bags: Sequence[bytes]) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float32]]:
    """Keys, rows and weights, sorted by key and then row. A key that a bag has twice is added up."""
    postings = np.frombuffer(b"".join(bags), _POSTING)
    rows = np.repeat(np.arange(len(bags), dtype=np.int32), [len(one) // _POSTING.itemsize for one in bags])
    order = np.argsort(postings["key"], kind="stable")
    keys, rows, weights = postings["key"][order], rows[order], postings["weight"][order]
    del postings, order
    first = np.flatnonzero(_changes(keys) | _changes(rows))
    if len(first) == len(keys):
        return keys, rows, weights
    return keys[first], rows[first], np.add.reduceat(weights, first)


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed
