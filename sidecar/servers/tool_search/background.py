"""The tasks and threads of one server, so that closing it leaves none behind."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_THREADS = 16
_WORK_SECONDS, _REST_SECONDS = 0.0005, 0.0001


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._threads = ThreadPoolExecutor(_THREADS, "tool-search")

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that outlives whoever waits for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def cancel(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def join(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Everyone may have stopped waiting, which is no reason for asyncio to complain.


async def pause(seconds: float, wake: asyncio.Event) -> None:
    """Sleep, unless woken."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
    wake.clear()


def paced(items: Iterable[T]) -> Iterator[T]:
    """For long loops in a thread. Otherwise the event loop waits 5 ms for the interpreter after every system call."""
    deadline = time.perf_counter() + _WORK_SECONDS
    for item in items:
        yield item
        if time.perf_counter() > deadline:
            time.sleep(_REST_SECONDS)
            deadline = time.perf_counter() + _WORK_SECONDS
