"""The running service: follows the configuration, and keeps the servers, routes and Redis in step with it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sidecar import __version__
from sidecar.config import Finding
from sidecar.config.discovery import discover
from sidecar.config.feed import Feed, Sources
from sidecar.config.higress import gateway_findings
from sidecar.config.plan import Plan
from sidecar.runtime.host import ReplicaHost, Surroundings
from sidecar.runtime.status import describe_entry, redacted, state_of
from sidecar.runtime.supervisor import Supervisor
from sidecar.servers import registry
from sidecar.telemetry import metrics
from sidecar.transport.bus import SessionBus
from sidecar.transport.http import Front
from sidecar.transport.redis_link import RedisLink
from sidecar.transport.routing import RouteTable
from sidecar.transport.sse import Sessions

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1
_CLOSE_SECONDS = 5


class Runtime:
    def __init__(self, sources: Sources, *, routes: Sequence[str] = (), replicas: int = 1) -> None:
        self.plan = Plan()
        self.warm = asyncio.Event()  # Set once the configuration is read and every entry has had its first try.
        self.stopping = False
        self.last_beat = time.monotonic()  # When the event loop was last seen to turn.
        self._sources, self._routes, self._replicas = sources, routes, replicas
        self._link = RedisLink()
        self._surroundings = Surroundings(self._link, serving=True)
        self.front = Front(Sessions(SessionBus(self._link)))
        self.supervisor = Supervisor(lambda name: ReplicaHost(name, self._surroundings), self._refresh_routes)
        self._plan_findings: list[Finding] = []
        self._reported: set[object] = set()

    @property
    def ready(self) -> bool:
        return self.warm.is_set() and not self.stopping

    async def run(self) -> None:
        """Follow the configuration until cancelled."""
        async with Feed(self._sources, registry.model_of) as feed, asyncio.TaskGroup() as group:
            group.create_task(self._keep_reporting())
            while True:
                try:
                    await self._apply(await feed.next(), feed)
                except Exception:
                    metrics.RELOADS.labels("broken").inc()
                    logger.exception("The configuration could not be applied, so the last one stays in use")

    async def close(self) -> None:
        self.stopping = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self.supervisor.close(), _CLOSE_SECONDS)
        await self._link.configure(None)

    def findings(self) -> list[Finding]:
        found = list(self._plan_findings)
        if self._link.problem:
            found.append(Finding("warning", f"{self._link.problem} Until then SSE works only within one replica."))
        for post in self.supervisor.posts:
            found += [Finding("error", problem) for problem in (post.failure, post.access.closed) if problem]
            found += [Finding("warning", f"{post.entry.path}: {text}") for text in state_of(post)[2].warnings]
        return list(dict.fromkeys(found))

    def status(self) -> dict[str, Any]:
        servers = [describe_entry(post.entry, *state_of(post)) for post in self.supervisor.posts]
        redis = "off" if self._link.config is None else "up" if self._link.connected else "down"
        warnings = [finding.message for finding in self.findings()]
        status = {"servers": servers, "warnings": warnings, "ready": self.ready, "redis": redis, "version": __version__}
        return dict(redacted(status))

    async def _apply(self, plan: Plan, feed: Feed) -> None:
        if self.plan.readings:
            broken = any(finding.level == "error" for finding in plan.findings)
            metrics.RELOADS.labels("broken" if broken else "ok").inc()
        else:
            await self._link.configure(plan.settings.redis if plan.settings.enable else None)
            await self._link.first_try()
        gateway = gateway_findings(plan, routes=self._routes, replicas=self._replicas)
        self._plan_findings = [finding for finding in (*plan.findings, *gateway) if finding.level != "ok"]
        self.plan = plan
        self._surroundings.update(plan.settings.limits, discover(plan, feed.ingresses))
        self.supervisor.apply(plan.entries if plan.settings.enable else ())
        await self._link.configure(plan.settings.redis if plan.settings.enable else None)

    def _refresh_routes(self) -> None:
        posts = self.supervisor.posts
        routes = [post.route() for post in posts if post.entry.path and not post.entry.skipped]
        self.front.swap(RouteTable(routes, self.plan.settings, loading=not self.plan.complete))
        if self.plan.complete and all(post.has_tried for post in posts):
            self.warm.set()
        self._report()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            self.last_beat = time.monotonic()
            self._report()

    def _report(self) -> None:
        """Log each finding and each change of state once, when it first shows."""
        if self.stopping:
            return
        lines: dict[object, tuple[int, str]] = {}
        for finding in self.findings():
            lines[finding] = logging.ERROR if finding.level == "error" else logging.WARNING, finding.message
        for post in self.supervisor.posts:
            (state, _, health), entry = state_of(post), post.entry
            level = logging.WARNING if state in ("degraded", "failed") else logging.INFO
            verdict = "has failed, for the cause above" if state == "failed" else f"is {state}"
            text = f"Server {entry.name} on {entry.path or 'no path'} {verdict}. {health.reason}".strip()
            if state != "starting":
                lines[id(post.instance), text] = level, text
        if self._link.connected:
            lines["redis"] = logging.INFO, "Redis is connected."
        for key, (level, text) in lines.items():
            if key not in self._reported:
                logger.log(level, "%s", text)
        self._reported = set(lines)
