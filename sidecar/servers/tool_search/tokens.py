"""An estimate of how much of a model's context a search saves."""

from collections.abc import Sequence

import numpy as np

from sidecar.servers import ToolFilter
from sidecar.servers.tool_search.catalog.entry import Entry
from sidecar.servers.tool_search.catalog.view import Catalog

_BYTES_A_TOKEN = 4  # The usual rule of thumb. Each model has its own tokenizer.


def tokens_of(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries) // _BYTES_A_TOKEN


def tokens_in(catalog: Catalog, tool_filter: ToolFilter | None) -> int:
    return tokens_of([catalog.entries[row] for row in np.flatnonzero(catalog.allowed(tool_filter)).tolist()])
