"""A `gateway` source: follows each MCP server that Higress fronts, as they come and go."""

import asyncio
import logging
from collections.abc import Callable

from sidecar.errors import Fault
from sidecar.servers import GATEWAY_CHANGED, Host, SourceHealth
from sidecar.servers.tool_search.background import Background, pause
from sidecar.servers.tool_search.config import SourceConfig
from sidecar.servers.tool_search.sources.feeds import Feed, discover
from sidecar.servers.tool_search.sources.follower import Follower
from sidecar.servers.tool_search.sources.offer import Offer
from sidecar.servers.tool_search.sources.plan import Claim
from sidecar.servers.tool_search.sources.writer import Writer

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_NONE_FOUND = "The gateway fronts no MCP server that can be indexed. Check match_list, or grant rbac.ingresses."


class Gateway:
    def __init__(
        self,
        source: SourceConfig,
        writer: Writer,
        host: Host,
        background: Background,
        *,
        follower_of: Callable[[Feed], Follower],
        taken: Callable[["Gateway"], set[str]],
    ) -> None:
        self.source = source
        self.followers: dict[str, Follower] = {}
        self.problems: list[str] = []
        self._writer, self._host, self._background = writer, host, background
        self._follower_of, self._taken = follower_of, taken
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._complete = self._was_empty = False

    def health(self) -> SourceHealth:
        """All its servers together."""
        each = [follower.health() for follower in self.followers.values()]
        successes = [one.last_success for one in each if one.last_success]
        failed = [f"{one.name}: {one.error}" for one in each if one.error]
        error = next(iter([*failed, *self.problems]), "")
        return SourceHealth(self.source.name, sum(one.tools for one in each), max(successes, default=None), error)

    async def look(self) -> None:
        """Learn which servers there are. It contacts none of them."""
        fronted = await self._host.fronted()
        found = discover(self.source, self._writer.replica.lens.owner, fronted, self._taken(self))
        followers = {} if fronted.complete else dict(self.followers)
        for feed in found.feeds:
            known = self.followers.get(feed.name)
            followers[feed.name] = known if known and known.feed == feed else self._follower_of(feed)
        await self._stop([name for name, follower in self.followers.items() if followers.get(name) is not follower])
        problems = found.problems if followers else [*found.problems, _NONE_FOUND]
        for problem in set(problems) - set(self.problems):
            logger.warning("%s: source %s: %s", self._host.name, self.source.name, problem)
        self.followers, self.problems, self._complete = followers, problems, fronted.complete

    async def follow(self) -> None:
        wake = asyncio.Event()
        stop_listening = self._host.listen(GATEWAY_CHANGED, wake.set)
        try:
            while True:
                await self.look()
                for name in self.followers.keys() - self._tasks.keys():
                    self._tasks[name] = self._background.spawn(self.followers[name].follow())
                interval = self.source.interval_seconds
                await pause(interval if await self._prune() else min(interval, _RETRY_SECONDS), wake)
        finally:
            stop_listening()
            await self._stop(list(self._tasks))

    async def _prune(self) -> bool:
        """Remove the tools of servers that are fronted no more. False if that must be tried again."""
        if not self._complete:
            return False
        was_empty, self._was_empty = self._was_empty, not self.followers
        if self._was_empty and not was_empty:
            return False  # As with a server that suddenly lists nothing, the next look must agree.
        replica = self._writer.replica
        try:
            catalog = replica.catalog or await replica.existing()
            for origin in list(catalog.origins if catalog else ()):
                ours = (origin.owner, origin.source) == (replica.lens.owner, self.source.name)
                if ours and origin.server not in self.followers:  # noqa: SIM102
                    if not await self._writer.sync(Offer(), Claim(origin, configured=True), lambda *_: None):
                        return False
        except Fault:
            return False  # The replica reports what is wrong with the store.
        return True

    async def _stop(self, names: list[str]) -> None:
        tasks = [self._tasks.pop(name) for name in names if name in self._tasks]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
