"""Keeps one server running for each entry. Each starts, retries and fails alone."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from sidecar.config.access import Access
from sidecar.config.entries import Entry
from sidecar.runtime.instance import Instance, describe, pauses, recipe, unstated_access
from sidecar.servers import Fault, Host
from sidecar.transport.access import Gate
from sidecar.transport.routing import Route

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Post:
    """An entry, and whichever instance is serving it."""

    entry: Entry
    instance: Instance | None = None
    building: asyncio.Task[None] | None = None
    wanted: object = None  # The recipe that is running, or being built.
    failure: str = ""  # Why `wanted` is not running.

    @property
    def has_tried(self) -> bool:
        return self.entry.config is None or bool(self.failure) or bool(self.instance and self.instance.started)

    @property
    def access(self) -> Access:
        problem = unstated_access(self.instance.server, self.entry) if self.instance else ""
        return Access.closed_by(problem) if problem else self.entry.access

    @property
    def problem(self) -> str:
        return self.entry.error or self.failure

    def route(self) -> Route:
        dispatcher = self.instance.dispatcher if self.instance else None
        return Route(self.entry, Gate(self.access), dispatcher, self.problem or "it is starting.")


class Supervisor:
    def __init__(self, host_for: Callable[[str], Host], on_change: Callable[[], None]) -> None:
        self.posts: list[Post] = []
        self._host_for, self._on_change = host_for, on_change
        self._tasks: set[asyncio.Task[None]] = set()

    def apply(self, entries: Sequence[Entry]) -> None:
        """Routes and access change at once. Servers whose config changed follow when they are warm."""
        spare, kept = self.posts, {}
        for same in (_same_route_and_name, _same_recipe, _same_route):
            for index, entry in enumerate(entries):
                if index not in kept and (post := next((p for p in spare if same(p.entry, entry)), None)):
                    kept[index] = post
                    spare.remove(post)
        self.posts = [kept.get(index) or Post(entry) for index, entry in enumerate(entries)]
        for post in spare:
            self._vacate(post)
        for post, entry in zip(self.posts, entries, strict=True):
            post.entry = entry
            if entry.config is None:
                self._vacate(post)
            elif post.wanted != recipe(entry) or post.failure:
                self._rebuild(post)
        self._on_change()

    async def close(self) -> None:
        self.apply(())
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _stop_building(self, post: Post) -> None:
        if post.building:
            post.building.cancel()
        post.building, post.wanted, post.failure = None, None, ""
        if post.instance and not post.instance.started:
            post.instance = None  # The build that was cancelled closes it.

    def _vacate(self, post: Post) -> None:
        self._stop_building(post)
        self._replace(post, None)

    def _replace(self, post: Post, instance: Instance | None) -> None:
        old, post.instance = post.instance, instance
        if old and old is not instance:
            self._spawn(old.close())

    def _rebuild(self, post: Post) -> None:
        failure = post.failure if post.wanted == recipe(post.entry) else ""
        self._stop_building(post)
        post.wanted = recipe(post.entry)
        if post.instance is None or post.instance.recipe != post.wanted:
            post.failure = failure
            post.building = self._spawn(self._build(post))

    async def _build(self, post: Post) -> None:
        for pause in pauses():
            try:
                return await self._try_once(post)
            except Exception as error:
                failure = f"{post.entry.place}: the server could not start. {describe(error)}"
                if failure != post.failure and not isinstance(error, Fault):
                    logger.exception("Server %s crashed while starting", post.entry.name)
                post.failure = failure
            finally:
                self._on_change()
            await asyncio.sleep(pause)

    async def _try_once(self, post: Post) -> None:
        instance = Instance(post.entry, self._host_for(post.entry.name))
        try:
            if problem := unstated_access(instance.server, post.entry):
                raise Fault(problem)
            if post.instance is None and not post.failure:
                # With no older version to serve meanwhile, this one answers `initialize` and `tools/list` at once.
                post.instance = instance
                self._on_change()
            await instance.start()
        except BaseException:
            if post.instance is instance:
                post.instance = None
            self._spawn(instance.close())
            raise
        if post.building is not asyncio.current_task():
            self._spawn(instance.close())  # Its `start` outlived being cancelled.
            return
        self._replace(post, instance)
        post.failure = ""
        instance.run()


def _same_route(old: Entry, new: Entry) -> bool:
    return old.route == new.route


def _same_route_and_name(old: Entry, new: Entry) -> bool:
    return old.route == new.route and old.name == new.name


def _same_recipe(old: Entry, new: Entry) -> bool:
    return recipe(old) == recipe(new)
