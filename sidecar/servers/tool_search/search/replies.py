"""The search tool's replies, and the cache of them."""

from collections import OrderedDict
from collections.abc import Hashable
from weakref import ref

from sidecar.servers import ToolResult
from sidecar.servers.results_format import results_reply
from sidecar.servers.tool_search.catalog.view import Catalog
from sidecar.servers.tool_search.search.finder import Found
from sidecar.telemetry.metrics import CACHE_LOOKUPS

DEGRADED_KEY = "mcp-sidecar/degraded"
_OVERHEAD_BYTES = 1000  # Of a cached reply's objects.


def reply(query: str, found: Found, *, as_results: bool) -> ToolResult:
    if as_results:
        result = results_reply(query, [(one.entry.name, one.entry.definition.decode()) for one in found.matches])
    else:
        tools = b",".join([one.entry.definition for one in found.matches])
        result = ToolResult.text((b'{"tools":[%b]}' % tools).decode())
    return ToolResult({**result.body, "_meta": {DEGRADED_KEY: found.degraded}}) if found.degraded else result


class ReplyCache:
    """The most recently used replies from one catalog. A key must hold everything else that shapes a reply."""

    def __init__(self, capacity_bytes: int, server: str) -> None:
        self._capacity, self._used = capacity_bytes, 0
        self._replies: OrderedDict[Hashable, tuple[ToolResult, int]] = OrderedDict()
        self._catalog: ref[Catalog] | None = None
        self._hits, self._misses = (CACHE_LOOKUPS.labels(server, "reply", result) for result in ("hit", "miss"))

    def get(self, catalog: Catalog, key: Hashable) -> ToolResult | None:
        if not self._catalog or self._catalog() is not catalog:
            self._catalog, self._used = ref(catalog), 0
            self._replies.clear()
        held = self._replies.get(key)
        if held is None:
            self._misses.inc()
            return None
        self._replies.move_to_end(key)
        self._hits.inc()
        return held[0]

    def put(self, catalog: Catalog, key: Hashable, query: str, result: ToolResult) -> None:
        if not self._capacity or not self._catalog or self._catalog() is not catalog or key in self._replies:
            return
        # In this order, because serialising makes a text keep its UTF-8 too.
        size = (result.plain_json or b"").__sizeof__() + result.body["content"][0]["text"].__sizeof__()
        size += query.__sizeof__() + _OVERHEAD_BYTES
        self._replies[key] = result, size
        self._used += size
        while self._used > self._capacity:
            self._used -= self._replies.popitem(last=False)[1][1]
