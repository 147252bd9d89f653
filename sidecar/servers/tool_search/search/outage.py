"""Embeds a query if the embedding API can do so soon, and otherwise says at once why not."""

import asyncio
import itertools
import logging

from sidecar.embeddings import Embedder, EmbeddingError, InputRefused, Vector
from sidecar.servers import Host
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.config import ToolSearchConfig

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 2


class QueryEmbedder:
    def __init__(self, embedder: Embedder, config: ToolSearchConfig, host: Host, background: Background) -> None:
        self.embedder = embedder
        self.fault = ""  # What is wrong with the API, until it next answers.
        self._wait, self._host, self._background = config.search.embedding_wait_seconds, host, background
        self._is_local = config.embedding.provider == "local"
        self._down = False  # One quick error is not an outage: the next query still tries.
        self._probing = False
        self._probes = itertools.count()

    async def promptly(self, text: str) -> Vector:
        """For a search that can go on without a vector."""
        if self._down:
            vector = self.embedder.cached_query(text)
            if vector is None:
                raise EmbeddingError(self.fault)
            return vector
        try:
            async with asyncio.timeout(self._wait):
                return await self.patiently(text)
        except TimeoutError:
            # A local model that is slow is merely busy. And only a server probes, so only there would an outage end.
            self._down = self._host.serving and not self._is_local
            self.report(self._slow())
            raise EmbeddingError(self.fault) from None

    async def patiently(self, text: str) -> Vector:
        try:
            return await self.embedder.embed_query(text)
        except EmbeddingError as error:
            if not isinstance(error, InputRefused):
                self.report(str(error))
            raise

    def report(self, fault: str) -> None:
        self.fault = fault
        if self._host.serving and not self._probing:
            logger.warning("%s: %s", self._host.name, fault)
            self._probing = True
            self._background.spawn(self._probe_until_it_answers())

    async def _probe_until_it_answers(self) -> None:
        try:
            while fault := await self._probe():
                self.fault, self._down = fault, not self._is_local
                await asyncio.sleep(_PROBE_SECONDS)
            logger.info("%s: queries are embedded again", self._host.name)
        finally:
            self.fault, self._down, self._probing = "", False, False

    async def _probe(self) -> str:
        try:
            async with asyncio.timeout(self._wait):
                await self.embedder.embed_query(f"health check {next(self._probes)}")  # A new text is never cached.
        except TimeoutError:
            return self._slow()
        except EmbeddingError as error:
            return str(error)
        return ""

    def _slow(self) -> str:
        if self._is_local:
            return (
                f"The local embedding model did not answer within {self._wait:g} s: it is overloaded, or still "
                "loading. If this lasts, add replicas or CPU."
            )
        return (
            f"The embedding API did not answer within {self._wait:g} s. Check embedding.baseURL and the API's load, "
            "or raise search.embeddingWaitSeconds."
        )
