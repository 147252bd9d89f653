"""A collection, as the event loop sees it. Every method may raise a `Fault`."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from sidecar.embeddings import Vector
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.config import VectorConfig
from sidecar.servers.tool_search.store.layout import Layout
from sidecar.servers.tool_search.store.rows import Row, RowId
from sidecar.telemetry.metrics import STORE_SECONDS
from sidecar.telemetry.tracing import span

if TYPE_CHECKING:
    from sidecar.servers.tool_search.store.driver import Driver

# pymilvus decodes a reply without letting the event loop run, so replies are kept small.
_PAGE_ROWS, _FETCH_ROWS = 1000, 250


class Collection:
    def __init__(self, config: VectorConfig, server: str, background: Background) -> None:
        self.config, self._server, self._background = config, server, background
        self._driver: Driver | None = None
        self._lock = threading.Lock()

    @property
    def revision(self) -> int | None:
        """A number that changes with every write, if the store has one: only the embedded store does."""
        return self._driver.engine.writes if self._driver and self._driver.engine else None

    def sibling(self, table: str) -> "Collection":
        return Collection(self.config.model_copy(update={"table_name": table}), self._server, self._background)

    async def describe(self) -> Layout:
        return cast(Layout, await self._run("describe"))

    async def create(self, dimensions: int) -> None:
        await self._run("create", dimensions)

    async def count(self, *, load: bool = True) -> int:
        """Reads that follow this see every write that came before it."""
        return cast(int, await self._run("count", load=load))

    async def scan(self, fields: list[str]) -> AsyncIterator[Sequence[Row]]:
        """Every row, by id, in pages. A page is decoded as it is read, which belongs in a thread."""
        after, size = None, _PAGE_ROWS if "metadata" in fields else 4 * _PAGE_ROWS
        while page := await self._run("page", after, size, fields):
            after = page[-1]["id"]
            yield page

    async def fetch(self, ids: Sequence[RowId], fields: list[str]) -> AsyncIterator[list[Row]]:
        for start in range(0, len(ids), _FETCH_ROWS):
            yield await self._run("fetch", ids[start : start + _FETCH_ROWS], fields)

    async def nearest(
        self, vector: Vector, limit: int, fields: list[str], ids: Sequence[RowId], *, keep: bool
    ) -> list[Row]:
        """Rows with a `score`, best first: only those of `ids` if `keep`, else all but those."""
        return cast(list[Row], await self._run("nearest", vector, limit, fields, ids, keep))

    async def upsert(self, rows: list[Row]) -> None:
        await self._run("upsert", rows)

    async def delete(self, ids: Sequence[RowId]) -> None:
        for start in range(0, len(ids), _PAGE_ROWS):
            await self._run("delete", ids[start : start + _PAGE_ROWS])

    async def settle(self) -> None:
        """Call this after a run of writes."""
        await self._run("settle")

    async def close(self) -> None:
        # Not on our own threads, which may all be waiting for calls that only this ends.
        await asyncio.to_thread(self._close)

    async def _run(self, operation: str, *arguments: Any, load: bool = True) -> Any:
        started, outcome = time.perf_counter(), "error"
        try:
            with span(f"milvus.{operation}"):
                result = await self._background.thread(lambda: self._open().run(operation, arguments, load=load))
            outcome = "ok"
            return result
        finally:
            STORE_SECONDS.labels(self._server, operation, outcome).observe(time.perf_counter() - started)

    def _open(self) -> "Driver":
        with self._lock:
            if self._driver is None:
                # Importing pymilvus takes most of a second.
                from sidecar.servers.tool_search.store.driver import Driver

                self._driver = Driver(self.config)
            return self._driver

    def _close(self) -> None:
        with self._lock:
            if self._driver:
                self._driver.close()
