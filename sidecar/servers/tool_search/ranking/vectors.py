"""How near a query's vector is to each tool's, in standard deviations of the cosine over the catalog."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.embeddings import Vector
from sidecar.servers.tool_search.ranking.order import Mask, Rows

SAMPLE_SIZE = 512  # Tools. Their cosines give the catalog's standard deviation to about 3%.
_BLOCK = 32  # Rows. Few enough for OpenBLAS's small-matrix kernel, at 16 queries of 1,024 dimensions.
_SMALL_CODES = 32_768  # Words. Up to here, numpy's cost for each call outweighs that of leaving the cache.


class CosineScale(NamedTuple):
    """The mean of one query's cosines over the catalog, and the inverse of their standard deviation."""

    mean: float
    factor: float

    @classmethod
    def of(cls, cosines: Vector) -> "CosineScale":
        mean = float(cosines.sum()) / len(cosines)
        centred = cosines - mean
        return cls(mean, 1 / max(math.sqrt(float(centred @ centred) / len(cosines)), 1e-3))

    def standardise(self, cosines: Vector) -> Vector:
        return (cosines - self.mean) * self.factor


def sample_rows(comparable: Mask) -> Rows:
    """Choose the rows that stand for a catalog. They are spread evenly, so every replica takes the same."""
    rows = np.flatnonzero(comparable)
    return rows if len(rows) <= SAMPLE_SIZE else rows[np.arange(SAMPLE_SIZE) * len(rows) // SAMPLE_SIZE]


def all_cosines(queries: Sequence[Vector], vectors: Vector) -> Sequence[Vector]:
    """Compute `queries @ vectors.T`. A batch shares one pass over the vectors."""
    if len(queries) < 2:
        return [vectors @ query for query in queries]
    # In blocks, because BLAS would first copy a large matrix, which takes longer than the product.
    batch = np.array(queries)
    blocks = len(vectors) // _BLOCK
    whole = blocks * _BLOCK
    stacked = batch @ vectors[:whole].reshape(blocks, _BLOCK, vectors.shape[1]).transpose(0, 2, 1)
    return list(np.hstack([stacked.transpose(1, 0, 2).reshape(len(batch), whole), batch @ vectors[whole:].T]))


class SignCodes:
    """Vectors cut down to one bit a dimension: whether it is above that of `centre`. Near vectors share most bits."""

    def __init__(self, vectors: Vector, centre: Vector) -> None:
        self._centre = centre
        self._words = -(-len(centre) // 64)
        self._distance_type = np.min_scalar_type(len(centre))  # Bytes add up without a conversion.
        # A word of every row lies together, so that each step of a scan is one long run.
        self._codes = np.empty((self._words, len(vectors)), np.uint64)
        for start in range(0, len(vectors), 4096):
            self._codes[:, start : start + 4096] = self._encode(vectors[start : start + 4096]).T

    def distances(self, query: Vector) -> NDArray[np.unsignedinteger]:
        """Count, for each row, the bits in which it differs from the query."""
        code = self._encode(query[None])
        if self._codes.size <= _SMALL_CODES:
            return np.asarray(np.add.reduce(np.bitwise_count(self._codes ^ code.T), 0, self._distance_type))
        total = np.zeros(self._codes.shape[1], self._distance_type)
        for start in range(0, len(total), _SMALL_CODES):
            part = total[start : start + _SMALL_CODES]
            for words, word in zip(self._codes[:, start : start + _SMALL_CODES], code[0], strict=True):
                part += np.bitwise_count(words ^ word)
        return total

    def _encode(self, vectors: Vector) -> NDArray[np.uint64]:
        signs = np.zeros((len(vectors), 64 * self._words), bool)
        np.greater(vectors, self._centre, out=signs[:, : len(self._centre)])
        return np.packbits(signs, axis=1).view(np.uint64)
