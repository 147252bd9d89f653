"""Whether anything is left behind by 100 reloads and 100,000 requests."""

import asyncio
import time

from benchmarks.drill.site import Target
from tests.harness.programs import eventually
from tests.harness.scrape import total
from tests.harness.service import write_config
from tests.harness.traffic import PATH, Traffic, instructions_at

ROUNDS, WARM_ROUNDS, REQUESTS = 100, 10, 1000
USUAL_QUERIES = 50
COUNTS = {"tasks": "tasks", "threads": "threads", "file descriptors": "process_open_fds"}


def configure(site, version):
    # Changing the embedding section too makes the service replace every connection that the entry has.
    entry = site.entry(description=version, embedding=site.embedding_api.config(batchSize=100, apiKey=f"key-{version}"))
    write_config(site.config, entry, redis={"address": site.redis.address})


async def one_round(site, service, version):
    """A reload under load, from clients that connect and leave. Returns the count of each outcome."""
    async with Traffic(lambda: service.url, USUAL_QUERIES, new_every=11) as traffic:
        traffic.start(clients=8, pause=0)
        configure(site, version)
        await eventually(lambda: len(traffic.calls) >= REQUESTS, "the round's requests")
    await eventually(lambda: instructions_at(service.url + PATH) == version, "the reload")
    return traffic.outcomes()


async def at_rest(service):
    """The least of each count over a pause that is long enough for idle connections to close."""
    least, end = dict.fromkeys(COUNTS, float("inf")), time.monotonic() + 20
    while time.monotonic() < end:
        least = {name: min(least[name], total(service, metric)) for name, metric in COUNTS.items()}
        await asyncio.sleep(0.5)
    return least, total(service, "process_resident_memory_bytes") / 2**20


async def run(site):
    configure(site, "start")
    service = site.serve("--config", site.config)
    for number in range(WARM_ROUNDS):
        await one_round(site, service, f"warm-{number}")
    before, warm = await at_rest(service)
    made = failed = 0
    for number in range(1, ROUNDS + 1):
        outcomes = await one_round(site, service, f"round-{number}")
        made, failed = made + outcomes.total(), failed + outcomes.total() - outcomes["ok"]
        if number % 10 == 0:
            memory = total(service, "process_resident_memory_bytes") / 2**20
            print(f"{number} reloads, {made} requests, {memory:.0f} MiB", flush=True)
    after, memory = await at_rest(service)
    return [
        Target("Every request succeeds", f"{failed} of {made} failed", not failed),
        *(
            Target(f"No more {n} than before", f"{before[n]:.0f}, then {after[n]:.0f}", after[n] <= before[n])
            for n in COUNTS
        ),
        Target("Memory within 10% of its warm level", f"{warm:.0f}, then {memory:.0f} MiB", memory <= warm * 1.1),
    ]
