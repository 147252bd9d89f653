"""Ten times the searches that a replica can serve, arriving on schedule whether or not it keeps up."""

import asyncio
import itertools
import json
import re
import time
from collections import Counter
from contextlib import suppress

from benchmarks.drill.site import CATALOG_SIZE, Target, allow_many_sockets
from tests.harness.programs import eventually
from tests.harness.scrape import total
from tests.harness.service import fetch, tool_call, write_config
from tests.harness.traffic import PATH, words_of

SECONDS = 20
MAX_CONNECTIONS = 10_000
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class Clients:
    """Bare HTTP, since a client library could not send ten times as fast as the service answers."""

    def __init__(self, port):
        self.port, self.outcomes = port, Counter()
        self._numbers, self._idle = itertools.count(), []

    async def search(self):
        number = next(self._numbers)
        query = f"{words_of(number % CATALOG_SIZE)} for order {number}"  # Never the same twice, so the model must run.
        body = json.dumps(tool_call("x_higress_tool_search", {"query": query}, number)).encode()
        try:
            reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(
                b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b"
                % (PATH.encode(), len(body), body)
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            reply = await reader.readexactly(int(_LENGTH.search(head)[1]))
        except (OSError, EOFError):
            self.outcomes["dropped"] += 1
            return
        if head[9:12] == b"200":
            self.outcomes["error" if b'"isError":true' in reply else "ok"] += 1
        else:
            self.outcomes["shed" if head[9:12] == b"503" and b"retry-after:" in head else "unexpected"] += 1
        if b"connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer))

    async def capacity(self, seconds=5):
        """Searches a second, from 32 clients that each wait for their reply."""
        self.outcomes.clear()
        end = time.monotonic() + seconds

        async def client():
            while time.monotonic() < end:
                await self.search()

        await asyncio.gather(*(client() for _ in range(32)))
        return self.outcomes["ok"] / seconds

    async def flood(self, rate):
        """Returns the rates that were sent and served. An arrival is skipped while every connection is busy."""
        self.outcomes.clear()
        start, due, sent, pending = time.monotonic(), 0, 0, set()
        while (elapsed := time.monotonic() - start) < SECONDS:
            for _ in range(min(int(elapsed * rate) - due, MAX_CONNECTIONS - len(pending))):
                pending.add(task := asyncio.create_task(self.search()))
                task.add_done_callback(pending.discard)
                sent += 1
            due = int(elapsed * rate)
            await asyncio.sleep(0.005)
        served = self.outcomes["ok"] / elapsed
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*pending), 60)
        self.outcomes["dropped"] += sent - self.outcomes.total()
        return sent / elapsed, served


def probe_health(service):
    """How long each probe took, on a new connection each time as a kubelet makes them."""
    seconds, end = [], time.monotonic() + SECONDS
    while (start := time.monotonic()) < end:
        assert fetch(f"{service.admin}/healthz")[0] == 200
        seconds.append(time.monotonic() - start)
        time.sleep(0.1)
    return seconds


async def run(site):
    write_config(site.config, site.entry(embedding={"provider": "local"}))
    service = site.serve("--config", site.config)
    allow_many_sockets()
    clients = Clients(service.mcp_port)
    await clients.capacity(1)
    capacity = await clients.capacity()
    (offered, served), probes = await asyncio.gather(
        clients.flood(10 * capacity), asyncio.to_thread(probe_health, service)
    )
    outcomes = +clients.outcomes
    degraded, memory = total(service, "degraded_searches_total"), total(service, "process_resident_memory_bytes")
    await eventually(lambda: total(service, "calls_in_flight") == 0, "the calls to end")
    service.wait_state("hybrid", "serving")
    afterwards = await clients.capacity()
    print(
        f"It serves {capacity:.0f} searches a second. Offered {offered:.0f}, it served {served:.0f}: {dict(outcomes)}."
    )
    print(f"{degraded:.0f} were ranked by keyword only. Memory: {memory / 2**20:.0f} MiB.")
    failed = outcomes.total() - outcomes["ok"] - outcomes["shed"]
    return [
        Target("The load is ten times its capacity", f"{offered / capacity:.1f} times", offered >= 9.5 * capacity),
        Target("The excess gets 503 with Retry-After", f"{outcomes['shed']} did", outcomes["shed"] > 0),
        Target("Every other request gets its result", f"{failed} did not", not failed),
        Target("/healthz answers within a second", f"{max(probes):.2f} s at worst of {len(probes)}", max(probes) <= 1),
        Target(
            "Afterwards it refuses nothing", f"{afterwards:.0f} searches a second", set(+clients.outcomes) == {"ok"}
        ),
    ]
