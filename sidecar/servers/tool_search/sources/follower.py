"""Keeps one feed's rows in step with it."""

import asyncio
import logging
import time

from sidecar.embeddings import EmbeddingError
from sidecar.errors import Fault
from sidecar.servers import SourceHealth
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.search.outage import QueryEmbedder
from sidecar.servers.tool_search.sources.feeds import Feed
from sidecar.servers.tool_search.sources.files import file_state
from sidecar.servers.tool_search.sources.writer import Writer

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RETRY_SECONDS = (1, 2, 4, 8)
_SMALL_SYNC = 300  # Tools that `start` waits for.
_WATCHED_NAMES = 20
_EMPTIED = "It lists no tools. Its tools are kept until the next sync agrees."


class Follower:
    def __init__(
        self, feed: Feed, writer: Writer, embedder: QueryEmbedder, server: str, background: Background
    ) -> None:
        self.feed = feed
        self.error = ""
        self.problems: list[str] = []
        self.progress: tuple[int, int] | None = None
        self.settled = asyncio.Event()  # The first sync has ended, or has turned out to be a long one.
        self._writer, self._embedder, self._server, self._background = writer, embedder, server, background
        self._last_success: float | None = None
        self._due, self._setbacks, self._was_empty = 0.0, 0, False
        self._file_state: object = None
        self._watched: list[str] = []

    @property
    def tools(self) -> int:
        catalog = self._writer.replica.catalog
        return catalog.origins[self.feed.origin] if catalog else 0

    def health(self) -> SourceHealth:
        error = self.error or (self.problems[0] if self.problems else "")
        return SourceHealth(self.feed.origin.label, self.tools, self._last_success, error)

    async def follow(self) -> None:
        while True:
            if time.monotonic() >= self._due or self._lost_rows() or await self._file_changed():
                await self.step()
            await asyncio.sleep(min(_POLL_SECONDS, self.feed.source.interval_seconds))

    async def step(self) -> None:
        finished, error = False, ""
        try:
            finished = await self._sync()
        except Fault as fault:
            error = str(fault)
            if isinstance(fault, EmbeddingError):
                self._embedder.report(error)
        except Exception as bug:  # It must cost only this source.
            logger.exception("%s: source %s failed", self._server, self.feed.origin.label)
            error = f"The sync failed with {type(bug).__name__}. The log has the details: please report them."
        finally:
            self.progress = None
            self.settled.set()
        if error and error != self.error:
            logger.warning("%s: source %s: %s", self._server, self.feed.origin.label, error)
        self.error, wait = error, self.feed.source.interval_seconds
        if finished:
            self._setbacks = 0
        elif self._was_empty and self.feed.endpoint:
            pass  # A server that is starting up may list nothing for a while, so asking again soon proves little.
        else:
            wait = min(wait, _RETRY_SECONDS[min(self._setbacks, len(_RETRY_SECONDS) - 1)])
            self._setbacks += 1
        self._due = time.monotonic() + wait

    async def _sync(self) -> bool:
        self._watched, was_empty, self._was_empty = [], self._was_empty, False
        await self._file_changed()
        offer = await self.feed.read(self._background)
        replica = self._writer.replica
        if not offer.tools and not offer.spared and offer.complete:
            await replica.existing()
            self._was_empty = True
            if self.tools and not was_empty:
                raise Fault(_EMPTIED)
        tally = await self._writer.sync(offer, self.feed.claim, self._advance)
        if tally is None:
            return False
        problems = [*offer.problems, *tally.problems]
        if problems and problems != self.problems:
            logger.warning("%s: source %s: %s", self._server, self.feed.origin.label, summarise(problems))
        self.problems, self._last_success = problems, time.time()
        names = [*tally.clashed[:_WATCHED_NAMES], *list(offer.tools)[:1]]
        self._watched = [name for name in names if replica.catalog and replica.catalog.has(name)]
        return True

    def _advance(self, done: int, total: int) -> None:
        self.progress = done, total
        if total > _SMALL_SYNC:
            self.settled.set()

    def _lost_rows(self) -> bool:
        """Whether the collection was emptied, or a name that clashed is free now."""
        catalog = self._writer.replica.catalog
        return not all(catalog and catalog.has(name) for name in self._watched)

    async def _file_changed(self) -> bool:
        if not self.feed.source.file:
            return False
        before, self._file_state = self._file_state, await self._background.thread(file_state, self.feed.source.file)
        return before != self._file_state


def summarise(problems: list[str]) -> str:
    shown = " ".join(problems[:3])
    return shown if len(problems) <= 3 else f"{shown} There are {len(problems) - 3:,} more: see `index --dry-run`."
