"""Picking and ordering the best scores, with ties broken the same way on every machine."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
Scores = NDArray[np.floating]

TIE = 1e-4  # Closer scores are equal: the last bits differ between processors, and with the size of a batch.
_SAMPLE_STEP = 17
_SAMPLED_FROM = 4096  # Fewer scores are quicker to partition whole.


def best_first(scores: Scores) -> Rows:
    """Order the positions by score. Ties keep their order: rounding would split those that straddle a step."""
    order = (-scores).argsort(kind="stable")
    descending = scores[order]
    places = np.zeros(len(order), np.intp)
    places[order[1:]] = (descending[:-1] - descending[1:] > TIE).cumsum()
    return places.argsort(kind="stable")


def top_rows(scores: Scores, count: int, allowed: Mask | None = None, floor: float = -np.inf) -> Rows:
    """Return the `count` best rows that are allowed and not below `floor`, in row order."""
    rows = None
    if len(scores) > max(2 * _SAMPLE_STEP * count, _SAMPLED_FROM):
        # A sample gives a score that about twice as many rows reach, which spares a partition of them all.
        sample = scores[::_SAMPLE_STEP] if allowed is None else scores[::_SAMPLE_STEP][allowed[::_SAMPLE_STEP]]
        guess = _nth_best(sample, 2 * count // _SAMPLE_STEP + 4)
        rows = _rows_from(scores, max(floor, guess - TIE), allowed)
        if len(rows) < count and guess > floor:
            rows = _rows_from(scores, floor, allowed)
    elif allowed is not None:
        rows = _rows_from(scores, floor, allowed)
    among = scores if rows is None else scores[rows]
    best = (among >= max(floor, _nth_best(among, count) - TIE)).nonzero()[0]
    if len(best) > count:
        best = np.sort(best[best_first(among[best])[:count]])
    return best if rows is None else rows[best]


def above_the_rest(scores: Scores, count: int, allowed: Mask | None) -> Rows:
    """Find the `count` best that are allowed, less those that tie with the next. For whole numbers, which often tie."""
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    return (scores > _nth_best(scores, count + 1)).nonzero()[0]


def _nth_best(scores: Scores, n: int) -> float:
    return float(np.partition(scores, -n)[-n]) if len(scores) >= n else -np.inf


def _rows_from(scores: Scores, floor: float, allowed: Mask | None) -> Rows:
    chosen = scores >= floor
    if allowed is not None:
        chosen &= allowed
    return chosen.nonzero()[0]
