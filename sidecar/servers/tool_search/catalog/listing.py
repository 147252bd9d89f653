"""The catalog by name: whole, filtered or in pages."""

import base64
import binascii
from collections.abc import Sequence

import numpy as np
import orjson

from sidecar.errors import Fault
from sidecar.servers import Listing, ToolFilter
from sidecar.servers.tool_search.background import Background, paced
from sidecar.servers.tool_search.catalog.entry import Entry, read_entry
from sidecar.servers.tool_search.catalog.replica import Replica
from sidecar.servers.tool_search.catalog.view import Catalog
from sidecar.servers.tool_search.ranking.text import description_of


class Lister:
    def __init__(self, replica: Replica, background: Background) -> None:
        self._replica, self._thread = replica, background.thread

    async def listing(self, tool_filter: ToolFilter | None, offset: int, limit: int, text: str) -> Listing:
        catalog = await self._replica.current()
        entries = await self._thread(_matching, catalog, tool_filter, text.strip().casefold())
        definitions = await self._definitions(catalog, entries[offset : offset + limit if limit else None], tool_filter)
        return Listing(await self._thread(lambda: [orjson.loads(one) for one in paced(definitions)]), len(entries))

    async def page(self, tool_filter: ToolFilter | None, cursor: object, size: int) -> str:
        """The list tool's reply. A cursor names a place, so it works on any replica and across changes."""
        catalog = await self._replica.current()
        allowed = await self._thread(catalog.allowed, tool_filter)
        start = _place(catalog, cursor) if cursor not in (None, "") else 0
        entries = [catalog.entries[start + row] for row in np.flatnonzero(allowed[start:])[: size + 1].tolist()]
        following = None
        if len(entries) > size:
            following = base64.urlsafe_b64encode(orjson.dumps([entries[size - 1].name, entries[size - 1].id])).decode()
        tools = b",".join(await self._definitions(catalog, entries[:size], tool_filter))
        return (b'{"tools":[%b],"nextCursor":%b}' % (tools, orjson.dumps(following))).decode()

    async def _definitions(
        self, catalog: Catalog, entries: Sequence[Entry], tool_filter: ToolFilter | None
    ) -> list[bytes]:
        if catalog.copy.detail != "names":
            return [entry.definition for entry in entries]
        found = {}
        async for rows in self._replica.collection.fetch([one.id for one in entries], catalog.copy.layout.text_fields):
            for entry in map(read_entry, rows):
                if tool_filter is None or tool_filter.allows(entry.name):  # It may have been renamed since.
                    found[entry.id] = entry.definition
        return [found[entry.id] for entry in entries if entry.id in found]


def _matching(catalog: Catalog, tool_filter: ToolFilter | None, text: str) -> list[Entry]:
    entries = [catalog.entries[row] for row in np.flatnonzero(catalog.allowed(tool_filter)).tolist()]
    if not text:
        return entries
    return [
        entry
        for entry in paced(entries)
        if text in entry.name.casefold() or text in description_of(orjson.loads(entry.definition or "{}")).casefold()
    ]


def _place(catalog: Catalog, cursor: object) -> int:
    try:
        name, last_id = orjson.loads(base64.urlsafe_b64decode(cursor))  # type: ignore[arg-type]
        rows = catalog.rows_named(name)
        return rows.start + sum(catalog.entries[row].id <= last_id for row in rows)
    except (binascii.Error, TypeError, ValueError):
        raise Fault("invalid cursor argument. Pass the last reply's nextCursor, or none for the first page.") from None
