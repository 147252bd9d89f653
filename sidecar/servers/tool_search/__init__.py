"""The server type `tool-search`: finds the few tools that fit a task, among thousands in Milvus.

A query goes `server` to `search` to `ranking`, over the `catalog`, which is a read copy of the `store`. Tools come
in through `sources`.
"""

from sidecar.servers.tool_search.server import ToolSearch

__all__ = ["ToolSearch"]
