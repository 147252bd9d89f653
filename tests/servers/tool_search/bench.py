"""A `tool-search` server in the test's own process, and a few tools to put in it."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from sidecar.config import Limits
from sidecar.config.fronted import Fronted
from sidecar.servers import Caller, Host, IndexRequest
from sidecar.servers.tool_search import ToolSearch
from tests.harness.embedding_api import bag_of_words
from tests.harness.programs import eventually
from tests.harness.upstream import tool

DIMENSIONS = 64
TOOLS = [
    tool("github___create_issue", "Open a new issue in a repository", title={"type": "string"}),
    tool("github___delete_repository", "Delete a repository for good"),
    tool("weather___get_forecast", "Get the weather forecast for a city", city={"type": "string"}),
    tool("mail___send", "Send an email to someone"),
    tool("calendar___add_event", "Put a meeting in the calendar"),
]
NAMES = sorted(one["name"] for one in TOOLS)


def many(count, server="bulk"):
    return [tool(f"{server}___tool_{n:05}", f"Handle widget w{n} of kind k{n % 7}") for n in range(count)]


def foreign_row(definition, *, id=None, dimensions=DIMENSIONS, **fields):
    """A row as someone's own script writes it."""
    vector = bag_of_words(definition.get("description", ""), dimensions)
    row = {"id": id or definition["name"], "content": definition.get("description", ""), "metadata": definition}
    return {**row, "vector": (vector / (vector @ vector) ** 0.5).tolist(), **fields}


def save(path, tools):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"tools": tools}))
    return str(draft.replace(path))


class SharedHost(Host):
    """Replicas that share a `peers` list hear each other's notices."""

    def __init__(self, name="search", *, peers=None, serving=True, release="", **limits):
        super().__init__(name, limits=Limits(**limits), release=release, serving=serving)
        self.listeners = [] if peers is None else peers
        self.gateway, self.grants_lease, self.leases_asked = Fronted(), True, 0

    @asynccontextmanager
    async def lease(self, name):
        self.leases_asked += 1
        yield self.grants_lease

    async def notify(self, topic):
        for host, wanted, callback in self.listeners:
            if wanted == topic and (host is not self or topic == "gateway"):
                callback()

    def listen(self, topic, callback):
        self.listeners.append(listener := (self, topic, callback))
        return lambda: self.listeners.remove(listener)

    async def fronted(self):
        return self.gateway


class Subject:
    def __init__(self, config, host):
        self.server = ToolSearch(ToolSearch.config_model.model_validate(config), host)
        self.host, self._running, self._closed = host, None, False

    async def serve(self):
        await self.server.start()
        self._running = asyncio.create_task(self.server.run())
        await asyncio.sleep(0)
        return self

    async def close(self):
        if self._closed:
            return
        self._closed = True
        if self._running:
            self._running.cancel()
            with suppress(asyncio.CancelledError):
                await self._running
        await self.server.close()

    @property
    def health(self):
        return self.server.health()

    async def result(self, query, caller=None, **arguments):
        return await self.server.call("x_higress_tool_search", {"query": query, **arguments}, caller or Caller())

    async def search(self, query, caller=None, **arguments):
        return json.loads((await self.result(query, caller, **arguments)).body["content"][0]["text"])["tools"]

    async def names(self, query, caller=None, **arguments):
        return [one["name"] for one in await self.search(query, caller, **arguments)]

    async def listed(self):
        return [one["name"] for one in (await self.server.listing(Caller(), limit=0)).tools]

    async def wait_listed(self, names):
        async def agrees():
            return self.health.tools == len(names) and await self.listed() == sorted(names)

        await eventually(agrees, f"the catalog to be {sorted(names)[:6]}", 30)

    async def wait_source(self, name, condition):
        return await eventually(lambda: next((s for s in self.health.sources if s.name == name and condition(s)), None))

    async def index(self, *inputs, **options):
        return await self.server.index(IndexRequest([str(one) for one in inputs], **options), lambda done, total: None)
