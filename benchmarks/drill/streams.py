"""What 10,000 idle SSE streams cost, and that they still work."""

import asyncio
import json

import redis

from benchmarks.drill.site import Target, allow_many_sockets
from tests.harness.programs import eventually
from tests.harness.scrape import total
from tests.harness.service import fetch, write_config
from tests.harness.traffic import PATH

STREAMS = 10_000
IDLE_SECONDS = 40  # Long enough for every stream to be sent keep-alives.


async def next_data(reader):
    await reader.readuntil(b"data: ")
    return (await reader.readline()).decode().strip()


async def open_stream(service):
    reader, writer = await asyncio.open_connection("127.0.0.1", service.mcp_port)
    writer.write(f"GET {PATH}/sse HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: text/event-stream\r\n\r\n".encode())
    status = int((await reader.readline()).split()[1])
    return reader, writer, await next_data(reader) if status == 200 else status


async def run(site):
    write_config(site.config, site.entry(), redis={"address": site.redis.address})
    holder, other = (site.serve("--config", site.config) for _ in range(2))
    allow_many_sockets()
    memory_before = total(holder, "process_resident_memory_bytes")
    streams = []
    async with asyncio.timeout(240):
        while len(streams) < STREAMS:
            streams += await asyncio.gather(*(open_stream(holder) for _ in range(100)))
        cpu_before = total(holder, "process_cpu_seconds_total")
        await asyncio.sleep(IDLE_SECONDS)
        cpu = (total(holder, "process_cpu_seconds_total") - cpu_before) / IDLE_SECONDS
        each = (total(holder, "process_resident_memory_bytes") - memory_before) / STREAMS / 1000
        held = total(holder, "open_streams")
        _, extra, refusal = await open_stream(holder)
        extra.close()

        answered = 0
        for number, (reader, _, endpoint) in enumerate(streams[::100]):
            if fetch(other.url + endpoint, {"jsonrpc": "2.0", "id": number, "method": "ping"})[0] == 202:
                answered += json.loads(await next_data(reader))["id"] == number
        other.stop()
        with redis.Redis("127.0.0.1", site.redis.port) as client:
            subscribers = len(client.client_list("pubsub"))

        for _, writer, _ in streams:
            writer.close()
        await eventually(lambda: total(holder, "open_streams") == 0, "the streams to be let go")
    print(f"Keeping {held:.0f} idle streams alive takes {cpu:.1%} of a core.")
    return [
        Target(f"{STREAMS} streams are held", f"{held:.0f}", held == STREAMS),
        Target("Under 40 KB each", f"{each:.1f} KB", each < 40),
        Target("One Redis subscriber connection", str(subscribers), subscribers == 1),
        Target("One more stream gets 503", str(refusal), refusal == 503),
        Target("They answer POSTs made to another replica", f"{answered} of 100 tried", answered == 100),
    ]
