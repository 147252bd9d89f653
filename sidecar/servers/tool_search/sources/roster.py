"""Every source of one entry."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sidecar.servers import Host, SourceHealth
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.catalog.replica import Replica
from sidecar.servers.tool_search.config import SourceConfig
from sidecar.servers.tool_search.search.outage import QueryEmbedder
from sidecar.servers.tool_search.sources.feeds import Feed, feed_of
from sidecar.servers.tool_search.sources.follower import Follower, summarise
from sidecar.servers.tool_search.sources.gateway import Gateway
from sidecar.servers.tool_search.sources.writer import Writer
from sidecar.servers.tool_search.store.layout import MissingCollection

_FIRST_FILL_SECONDS = 5


class Roster:
    def __init__(
        self,
        sources: Sequence[SourceConfig],
        replica: Replica,
        embedder: QueryEmbedder,
        host: Host,
        background: Background,
    ) -> None:
        writer = Writer(replica, embedder.embedder, host, background)

        def follower_of(feed: Feed) -> Follower:
            return Follower(feed, writer, embedder, host.name, background)

        self._background, self._replica = background, replica
        self._direct = {one.name: follower_of(feed_of(one, replica.lens.owner)) for one in sources if not one.gateway}
        self._gateways = [
            Gateway(one, writer, host, background, follower_of=follower_of, taken=self._taken)
            for one in sources
            if one.gateway
        ]
        self._first_steps: dict[str, asyncio.Task[None]] = {}

    def followers(self) -> Iterator[Follower]:
        yield from self._direct.values()
        for gateway in self._gateways:
            yield from gateway.followers.values()

    def server_named(self, name: str) -> Feed | None:
        """The live server whose tools start with `<name>___`."""
        for followers in (self._direct, *(gateway.followers for gateway in self._gateways)):
            if (follower := followers.get(name)) and follower.feed.endpoint:
                return follower.feed
        return None

    async def look(self) -> None:
        for gateway in self._gateways:
            await gateway.look()

    async def start(self) -> None:
        """Sync the files, and return once those that are small are done.

        With no collection yet, the servers get a moment too, so that a new pod does not turn ready with nothing.
        """
        files = {name: follower for name, follower in self._direct.items() if not follower.feed.endpoint}
        self._first_steps = {name: self._background.spawn(follower.step()) for name, follower in files.items()}
        await self.look()
        for follower in files.values():
            await follower.settled.wait()
            if follower.progress:
                return  # The others queue behind this long one.
        if isinstance(self._replica.fault, MissingCollection):
            servers = {name: follower for name, follower in self._direct.items() if name not in files}
            self._first_steps |= {name: self._background.spawn(follower.step()) for name, follower in servers.items()}
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_FILL_SECONDS):
                    for follower in servers.values():
                        await follower.settled.wait()

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as group:
            for name in self._direct:
                group.create_task(self._follow(name))
            for gateway in self._gateways:
                group.create_task(gateway.follow())

    def health(self) -> list[SourceHealth]:
        return [one.health() for one in self.followers()] + [one.health() for one in self._gateways]

    def warnings(self) -> Iterator[str]:
        for follower in self.followers():
            for problem in filter(None, (follower.error, summarise(follower.problems))):
                yield f"Source {follower.feed.origin.label}: {problem}"
        for gateway in self._gateways:
            for problem in gateway.problems:
                yield f"Source {gateway.source.name}: {problem}"

    async def _follow(self, name: str) -> None:
        if first_step := self._first_steps.pop(name, None):
            await first_step
        await self._direct[name].follow()

    def _taken(self, gateway: Gateway) -> set[str]:
        earlier = self._gateways[: self._gateways.index(gateway)]
        names = {name for name, follower in self._direct.items() if follower.feed.endpoint}
        return names.union(*(one.followers for one in earlier))
