"""Keeps the catalog in step with the collection."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

from sidecar.errors import Fault
from sidecar.servers import Host
from sidecar.servers.tool_search.background import Background, pause
from sidecar.servers.tool_search.catalog.copy import Copy, Detail, Reader
from sidecar.servers.tool_search.catalog.heap import release_free_memory
from sidecar.servers.tool_search.catalog.view import Catalog, Example, Lens
from sidecar.servers.tool_search.store.collection import Collection
from sidecar.servers.tool_search.store.layout import MissingCollection

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2
# Lets a reload start from the copy of the instance that it replaces, if it logs in to the same collection.
_latest: WeakValueDictionary[object, Catalog] = WeakValueDictionary()


class Replica:
    def __init__(self, collection: Collection, lens: Lens, detail: Detail, host: Host, background: Background) -> None:
        self.collection, self.lens, self.detail = collection, lens, detail
        self.catalog: Catalog | None = None
        self.fault: Fault | None = None  # Why the last refresh failed.
        self.refreshed_at: float | None = None
        self._host, self._background = host, background
        self._reader = Reader(collection, background)
        self._examples: Mapping[str, Example] = {}
        self._revision: object = None
        self._turn, self._wake = asyncio.Lock(), asyncio.Event()
        self._newest: asyncio.Task[Catalog] | None = None
        self._newest_began = True
        config = collection.config
        self._topic = f"catalog:{config.database}:{config.table_name}"
        login = config.username, config.password, config.token
        self._key = config.url, config.database, config.table_name, login, detail

    async def take_over(self) -> bool:
        """Serve the copy that another instance holds, if there is one, until the first refresh."""
        if theirs := _latest.get(self._key):
            async with self._turn:
                if self.catalog is None and theirs.lens == self.lens and not (theirs.examples or self._examples):
                    self.catalog, self._examples = theirs, theirs.examples  # Building it again would change nothing.
                await self._show((self.catalog or theirs).copy)
        return self.catalog is not None

    async def current(self) -> Catalog:
        """The catalog. While there is none, each call tries the store."""
        if self.catalog is None and self._newest and not self._newest.done():
            with suppress(MissingCollection):  # It may have been created since that read began.
                await asyncio.shield(self._newest)
        return self.catalog or await self.refresh()

    async def refresh(self) -> Catalog:
        """A catalog that has every write made before this call. Callers that arrive together share one read."""
        if self._newest is None or self._newest_began:
            self._newest, self._newest_began = self._background.spawn(self._refresh()), False
        return await asyncio.shield(self._newest)

    async def existing(self) -> Catalog | None:
        """A fresh catalog, or None if the collection has yet to be created."""
        try:
            return await self.refresh()
        except MissingCollection:
            return None

    async def announce(self) -> None:
        """Show our writes on the other replicas."""
        await self._host.notify(self._topic)

    def doubt(self, fault: Fault) -> None:
        """Take note that a search of the store failed, and look again soon."""
        if not self.fault:
            self._wake.set()
        self.fault = type(fault)(*fault.args)

    def forget(self) -> None:
        self.catalog = self._newest = None

    async def use_examples(self, examples: Mapping[str, Example]) -> None:
        self._examples = examples
        if self.catalog:
            async with self._turn:
                if self.catalog:
                    await self._show(self.catalog.copy)

    async def follow(self, seconds: float) -> None:
        stop_listening = self._host.listen(self._topic, self._wake.set)
        try:
            took = 0.0
            while True:
                # A write that just missed one read shows at the end of the next. A huge collection takes longer.
                wait = max(seconds - 2 * took, min(took, seconds))
                await pause(min(wait, _RETRY_SECONDS) if self.fault else wait, self._wake)
                started = time.monotonic()
                with suppress(Fault):
                    await self.refresh()
                took = time.monotonic() - started
        finally:
            stop_listening()

    async def _refresh(self) -> Catalog:
        async with self._turn:
            self._newest_began = True
            try:
                catalog = await self._read()
            except Fault as fault:
                if isinstance(fault, MissingCollection):
                    self.catalog = None
                elif self._host.serving and str(fault) != str(self.fault):
                    logger.warning("%s: %s", self._host.name, fault)
                self.fault = type(fault)(*fault.args)  # Without the traceback, whose frames hold a copy.
                raise
            if self.fault and self._host.serving:
                logger.info("%s: the collection can be read, and has %d tools", self._host.name, catalog.size)
            self.fault, self.refreshed_at = None, time.time()
            return catalog

    async def _read(self) -> Catalog:
        most = self._host.limits.max_tools_in_memory
        revision = self.collection.revision, most
        if self.catalog and revision[0] is not None and revision == self._revision:
            return self.catalog
        copy = await self._reader.read(self.catalog.copy if self.catalog else None, self.detail, most)
        self._revision = revision
        catalog = await self._show(copy)
        await self._background.thread(release_free_memory)
        return catalog

    async def _show(self, copy: Copy) -> Catalog:
        while not (self.catalog and self.catalog.copy is copy and self.catalog.examples is self._examples):
            self.catalog = await self._background.thread(Catalog, copy, self.lens, self._examples)
        if self._host.serving:
            _latest[self._key] = self.catalog
        return self.catalog
