"""Syncs while serving: one at a time here, and on one replica at a time."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext

from sidecar.embeddings import Embedder
from sidecar.servers import Host
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.catalog.replica import Replica
from sidecar.servers.tool_search.catalog.view import Catalog
from sidecar.servers.tool_search.sources.offer import Offer
from sidecar.servers.tool_search.sources.plan import Claim, Plan, plan_sync
from sidecar.servers.tool_search.sources.sync import Sync, Tally

logger = logging.getLogger(__name__)


class Writer:
    def __init__(self, replica: Replica, embedder: Embedder, host: Host, background: Background) -> None:
        self.replica, self._embedder, self._host, self._thread = replica, embedder, host, background.thread
        self._turn = asyncio.Lock()

    async def sync(self, offer: Offer, claim: Claim, progress: Callable[[int, int], None]) -> Tally | None:
        """None if another replica is syncing."""
        if (catalog := self.replica.catalog) and not self.replica.fault:
            plan = await self._plan(offer, claim, catalog)
            if not plan.writes:
                return Tally().note(plan)
        config = self.replica.collection.config
        # Each replica has an embedded store to itself, and must fill it whatever the others do.
        lease = nullcontext(True) if config.folder else self._host.lease(f"sync:{config.database}:{config.table_name}")
        async with self._turn, lease as granted:
            if not granted:
                return None
            catalog = await self.replica.existing()
            plan = await self._plan(offer, claim, catalog)
            tally = Tally().note(plan)
            if catalog and not plan.writes:
                return tally
            try:
                await Sync(self.replica, self._embedder, claim, tally).apply(plan, progress)
            finally:
                if tally.embedded or tally.rewritten or tally.removed or plan.replaced:
                    await self.replica.announce()
            await self.replica.existing()
        logger.info("%s: source %s: %s", self._host.name, claim.origin.label, tally)
        return tally

    async def _plan(self, offer: Offer, claim: Claim, catalog: Catalog | None) -> Plan:
        return await self._thread(plan_sync, offer, catalog.entries if catalog else (), claim, self.replica.lens)
