"""Runs the ranking where it holds nobody up."""

import asyncio

from sidecar.servers.tool_search.background import Background
from sidecar.servers.tool_search.ranking.hybrid import HybridIndex, Question, Ranked

# Below these a ranking takes under a millisecond, which is no more than handing it to a thread would cost.
_INLINE_CELLS, _INLINE_CHARS = 3_000_000, 2000
_BATCH = 32


class Ranker:
    """Queries on a large catalog wait for a thread, and those that wait together share one pass over its vectors."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._waiting: list[tuple[HybridIndex, Question, asyncio.Future[list[Ranked]]]] = []
        self._working = False

    async def rank(self, index: HybridIndex, question: Question) -> list[Ranked]:
        if index.cells <= _INLINE_CELLS and len(question.text) <= _INLINE_CHARS:
            return index.rank([question])[0]
        answer: asyncio.Future[list[Ranked]] = asyncio.get_running_loop().create_future()
        self._waiting.append((index, question, answer))
        if not self._working:
            self._working = True
            self._background.spawn(self._work())
        return await answer

    async def _work(self) -> None:
        try:
            while waiting := [one for one in self._waiting if not one[2].done()]:
                self._waiting = waiting
                index = waiting[0][0]
                batch = [(question, answer) for its, question, answer in waiting[:_BATCH] if its is index]
                ranking = self._background.thread(index.rank, [question for question, _ in batch])
                await asyncio.wait([ranking])
                for position, (_, answer) in enumerate(batch):
                    if answer.done():
                        continue
                    if error := ranking.exception():
                        answer.set_exception(error)
                    else:
                        answer.set_result(ranking.result()[position])
        finally:
            self._waiting, self._working = [], False
