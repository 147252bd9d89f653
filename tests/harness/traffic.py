"""Searches on both transports, each with one right answer, and a record of what became of every one."""

import asyncio
import itertools
import json
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from tests.harness.service import fetch, tool_call

PATH = "/mcp-servers/tool-search"
# Outcomes that nothing excuses. The others are ok, error (a result with isError), refused (an HTTP error that gives
# its cause) and unreachable (no connection, so nothing was accepted).
FAULTS = ("wrong", "crossed", "duplicate", "lost", "unclear")
_PATIENCE = 45  # Seconds: longer than the service's own limit on a search.


def words_of(number):
    return f"alpha{number} bravo{number} charlie{number} delta{number}"


def catalog(size):
    """Tools that share no word, so that any ranking, with or without vectors, puts the same one first."""
    return [{"name": f"tool{n}", "description": words_of(n), "inputSchema": {"type": "object"}} for n in range(size)]


def instructions_at(url, headers=None):
    """A server's description, which shows the version of its configuration, or the HTTP status that refused it."""
    params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    status, reply = fetch(url, {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}, headers)
    return reply["result"]["instructions"] if status == 200 else status


@dataclass
class Call:
    id: int
    transport: str
    tool: int
    query: str
    sent: float
    ended: float = 0
    outcome: str = ""
    detail: str = ""

    @property
    def message(self):
        return tool_call("x_higress_tool_search", {"query": self.query, "topK": 3}, self.id)

    def end(self, outcome, detail=""):
        self.outcome, self.detail, self.ended = outcome, detail, time.monotonic()

    def judge(self, reply):
        if reply.get("id") != self.id:
            return self.end("crossed", f"sent {self.id}, got {reply.get('id')}")
        if "result" not in reply:
            return self.end("unclear", json.dumps(reply))
        text = reply["result"]["content"][0]["text"]
        if reply["result"].get("isError"):
            return self.end("error" if text else "unclear", text)
        names = [tool["name"] for tool in json.loads(text)["tools"]]
        return self.end("ok") if names[:1] == [f"tool{self.tool}"] else self.end("wrong", f"{self.tool}: {names}")

    def refuse(self, status, body):
        self.end("refused" if status in (404, 503) and body else "unclear", f"{status} {body}")


class Traffic:
    """`origin()` names where the next request goes. As a context manager it waits at the end for every call."""

    def __init__(self, origin, catalog_size, *, path=PATH, new_every=1):
        """Every `new_every`th query is one that no cache has seen."""
        self.origin, self.path, self.new_every, self.calls = origin, path, new_every, []
        self._size, self._ids, self._stopping, self._clients = catalog_size, itertools.count(1), False, []

    async def __aenter__(self):
        import aiohttp

        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        self._unreachable, self._cut = aiohttp.ClientConnectorError, (aiohttp.ClientError, TimeoutError)
        return self

    async def __aexit__(self, failure, *_):
        self._stopping = True
        async with self.session:
            for client in self._clients if failure else ():
                client.cancel()
            await asyncio.gather(*self._clients, return_exceptions=bool(failure))

    def start(self, clients, pause):
        """Start this many clients on each transport. Each waits for its reply, and then for `pause` seconds."""
        for client in (self._http_client, self._sse_client) * clients:
            self._clients.append(asyncio.create_task(client(pause)))

    def outcomes(self):
        return Counter(call.outcome for call in self.calls)

    def _call(self, transport):
        number = next(self._ids)
        tool = number % self._size
        query = words_of(tool) + (f" n{uuid.uuid4().hex[:10]}" if number % self.new_every == 0 else "")
        self.calls.append(Call(number, transport, tool, query, time.monotonic()))
        return self.calls[-1]

    async def _post(self, call, target, expected):
        """The response's body, or None once the call has been given its outcome."""
        try:
            async with (
                asyncio.timeout(_PATIENCE),
                self.session.post(self.origin() + target, json=call.message) as response,
            ):
                body = await response.text()
        except self._unreachable as error:
            return call.end("unreachable", str(error))
        except self._cut as error:
            return call.end("lost", repr(error))
        return body if response.status == expected else call.refuse(response.status, body)

    async def search(self):
        """One search over streamable HTTP."""
        call = self._call("http")
        if (body := await self._post(call, self.path, 200)) is not None:
            call.judge(json.loads(body))
        return call

    async def _http_client(self, pause):
        while not self._stopping:
            await self.search()
            await asyncio.sleep(pause)

    async def _sse_client(self, pause):
        while not self._stopping:
            with suppress(*self._cut):
                async with self.session.get(f"{self.origin()}{self.path}/sse") as stream:
                    if stream.status == 200:
                        await self._converse(stream, pause)
            await asyncio.sleep(0.05)

    async def _converse(self, stream, pause):
        """Make calls on one stream until it ends. Unlike most clients, this one carries on after a 503."""
        events, asked, replied = _data_of(stream), {}, asyncio.Event()
        endpoint = await anext(events, None)

        async def read():
            with suppress(*self._cut):
                async for data in events:
                    reply = json.loads(data)
                    if (call := asked.get(reply.get("id"))) is None:
                        self._call("sse").end("crossed", data[:200])
                    elif call.outcome:
                        call.end("duplicate", f"a reply after the outcome {call.outcome}")
                    else:
                        call.judge(reply)
                        replied.set()
            replied.set()

        reader = asyncio.create_task(read())
        while endpoint and not (self._stopping or reader.done()):
            call = self._call("sse")
            asked[call.id] = call
            replied.clear()
            if await self._post(call, endpoint, 202) is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(replied.wait(), _PATIENCE)
                if not call.outcome:
                    call.end("lost", "202, then the stream ended" if reader.done() else "202, then nothing")
            elif call.detail.startswith("404"):
                break
            await asyncio.sleep(pause)
        if not reader.cancel():
            reader.result()


async def _data_of(stream):
    async for line in stream.content:
        if line.startswith(b"data:"):
            yield line[5:].strip().decode()
