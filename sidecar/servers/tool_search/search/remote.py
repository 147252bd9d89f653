"""Searching Milvus itself: for `ranking: vector`, and for candidates above the in-memory limit."""

import numpy as np

from sidecar.embeddings import Vector
from sidecar.servers import ToolFilter
from sidecar.servers.tool_search.catalog.view import Catalog
from sidecar.servers.tool_search.ranking.hybrid import Mask
from sidecar.servers.tool_search.store.collection import Collection
from sidecar.servers.tool_search.store.rows import Row, read_row

_TRIES = 3


async def nearest_rows(
    collection: Collection,
    catalog: Catalog,
    vector: Vector,
    limit: int,
    tool_filter: ToolFilter | None,
    allowed: Mask,
    *,
    with_vectors: bool = False,
) -> list[Row]:
    """The nearest rows that the caller may see, in Milvus's order. It filters before it cuts to `limit`."""
    usable = allowed & catalog.comparable
    count = int(np.count_nonzero(usable))
    if len(usable) and not count:
        return []
    keep = 2 * count < len(usable)  # The shorter of the two lists is sent.
    ids = [catalog.entries[row].id for row in np.flatnonzero(usable if keep else ~usable).tolist()]
    fields = [*catalog.copy.layout.text_fields, *(["vector"] if with_vectors else [])]
    for _ in range(_TRIES):
        rows = await collection.nearest(vector, limit, fields, ids, keep=keep)
        # Rows written since the last refresh are not in the catalog, so each is judged by what it holds.
        refused = {row["id"] for row in rows if not _may_show(row, catalog, tool_filter)}
        if not refused:
            break
        ids = [one for one in ids if one not in refused] if keep else [*ids, *refused]
    return list({row["id"]: row for row in rows if row["id"] not in refused}.values())


def _may_show(row: Row, catalog: Catalog, tool_filter: ToolFilter | None) -> bool:
    definition, stamp = read_row(row)
    if catalog.lens.hides(stamp) or not catalog.lens.compares(stamp):
        return False
    return tool_filter is None or tool_filter.allows(definition["name"])
