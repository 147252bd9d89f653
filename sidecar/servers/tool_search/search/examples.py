"""`search.examples` and `search.examplesFile`: read, embedded, and handed to the catalog."""

import asyncio
from collections.abc import Sequence

import numpy as np

from sidecar.embeddings import Embedder, InputRefused, Vector
from sidecar.errors import Fault
from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.catalog.replica import Replica
from sidecar.servers.tool_search.catalog.view import Example
from sidecar.servers.tool_search.config import SearchConfig
from sidecar.servers.tool_search.queries import read_queries
from sidecar.servers.tool_search.sources.files import file_state

_POLL_SECONDS, _RETRY_SECONDS = 1, 5
_AT_ONCE = 10  # Searches queue behind no more than this.


class Examples:
    def __init__(self, config: SearchConfig, embedder: Embedder, replica: Replica, background: Background) -> None:
        self._config, self._embedder, self._replica, self._thread = config, embedder, replica, background.thread
        self._vectors: dict[str, Vector | None] = {}
        self._texts: dict[str, list[str]] = {}
        self._file_state: object = None
        self.wanted = config.ranking == "hybrid" and bool(config.examples or config.examples_file)
        self.file_fault = self.embedding_fault = ""

    async def load(self) -> None:
        """Whatever cannot be read or embedded is left as it was."""
        if not self.wanted:
            return
        texts = await self._thread(self.read)
        if texts != self._texts:
            self._texts = texts
            await self._hand_over()  # Their words count even while the embedding API is away.
        every = {text for some in texts.values() for text in some}
        self._vectors = {text: vector for text, vector in self._vectors.items() if text in every}
        missing = sorted(every - self._vectors.keys())
        try:
            for start in range(0, len(missing), _AT_ONCE):
                await self._embed(missing[start : start + _AT_ONCE])
            self.embedding_fault = ""
        except Fault as fault:
            self.embedding_fault = f"search.examples count by keyword only, until they can be embedded. {fault}"
            return
        if missing:
            await self._hand_over()

    async def follow(self) -> None:
        while self.wanted:
            await asyncio.sleep(_RETRY_SECONDS if self.embedding_fault else _POLL_SECONDS)
            if self.embedding_fault or await self._thread(file_state, self._config.examples_file) != self._file_state:
                await self.load()

    def read(self) -> dict[str, list[str]]:
        texts = {name: list(some) for name, some in self._config.examples.items() if some}
        if path := self._config.examples_file:
            self._file_state = file_state(path)
            try:
                queries = read_queries(path)
            except Fault as fault:
                self.file_fault = f"search.examplesFile: {fault}"
                return self._texts or texts
            for query in queries:
                for name in query.relevant:
                    texts.setdefault(name, []).append(query.text)
        self.file_fault = ""
        return texts

    async def _embed(self, texts: Sequence[str]) -> None:
        outcomes = await asyncio.gather(*map(self._embedder.embed_query, texts), return_exceptions=True)
        for text, outcome in zip(texts, outcomes, strict=True):
            if isinstance(outcome, BaseException) and not isinstance(outcome, InputRefused):
                raise outcome
            self._vectors[text] = None if isinstance(outcome, InputRefused) else outcome

    async def _hand_over(self) -> None:
        examples = await self._thread(lambda: {name: self._example(texts) for name, texts in self._texts.items()})
        await self._replica.use_examples(examples)

    def _example(self, texts: list[str]) -> Example:
        vectors = [vector for text in texts if (vector := self._vectors.get(text)) is not None]
        return Example(texts, np.mean(vectors, axis=0) if vectors else None)
