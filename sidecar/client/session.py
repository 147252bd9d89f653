"""One session with a server, on the SDK's client. Importing this is slow, so `Connection` does it on first use."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client._probe import negotiate_auto
from mcp.client.session import ClientSession
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map
from mcp_types import PARSE_ERROR, Implementation

from sidecar import __version__
from sidecar.client import http
from sidecar.client.endpoint import Endpoint, Transport
from sidecar.client.errors import ClientError, SessionLost, WrongTransport, timed_out

# A server need never answer a cancelled request, which then holds its connection until the session ends.
_MOST_ABANDONED = 8


class _RawSession(ClientSession):
    """The SDK checks each result against its models, so one odd tool would lose a list, and a new field be dropped."""

    @property
    def ended(self) -> bool:
        return bool(getattr(self._dispatcher, "_closed", False))

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        request: dict[str, Any] = {"method": method, "params": dict(params)}
        options: CallOptions = {}
        self._stamp(request, options)
        options["headers"] = options.get("headers", {}) | self._headers_for_params(request, params, None)
        return await self._dispatcher.send_raw_request(method, request["params"], options)

    def learn_headers(self, tools: Iterable[Any]) -> None:
        """From 2026-07-28, a tool's schema can ask for arguments to be repeated as headers."""
        for tool in tools:
            name, schema = (tool.get("name"), tool.get("inputSchema")) if isinstance(tool, dict) else (None, None)
            if isinstance(name, str) and isinstance(schema, dict) and not find_invalid_x_mcp_header(schema):
                self._x_mcp_header_maps[name] = x_mcp_header_map(schema)


class Session:
    """It starts to connect when it is made. One task owns the SDK's contexts, which must end where they began."""

    def __init__(self, endpoint: Endpoint, transport: Transport | None, *, timeout: float, connections: int) -> None:
        self.transport = transport
        self._endpoint, self._timeout, self._connections = endpoint, timeout, connections
        self._sdk: _RawSession | None = None
        self._failure: ClientError | None = None
        self._settled = asyncio.Event()
        self._lanes = asyncio.Semaphore(connections)
        self._requests: set[asyncio.Task[dict[str, Any]]] = set()
        self._abandoned = 0
        self._retired = False
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._own())

    @property
    def usable(self) -> bool:
        return not (self._retired or self._failure or self.task.done() or (self._sdk and self._sdk.ended))

    def retire(self) -> None:
        """Take no more requests, and end when those in flight have."""
        self._retired = True
        if not self._requests:
            self._scope.cancel()

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self.task, *self._requests])

    async def request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        # A task of its own, because the SDK holds up a cancelled caller while it tells the server.
        task = asyncio.create_task(self._request(method, params))
        self._requests.add(task)
        task.add_done_callback(self._finished)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            raise

    def _finished(self, task: asyncio.Task[dict[str, Any]]) -> None:
        self._requests.discard(task)
        lost = not task.cancelled() and isinstance(task.exception(), SessionLost)
        if lost or self._retired or self._abandoned >= _MOST_ABANDONED:
            self.retire()

    async def _request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        await self._settled.wait()
        if self._sdk is None:
            raise self._failure or ClientError(f"The connection to {self._endpoint} was closed.")
        async with AsyncExitStack() as stack:
            if self.transport == "streamable":  # On SSE, every reply shares one stream.
                await stack.enter_async_context(self._lanes)
            try:
                result = await self._sdk.ask(method, params)
            except asyncio.CancelledError:
                self._abandoned += 1
                raise
            except Exception as error:
                raise self._explain(error) from None
        if method == "tools/list" and self._sdk.discover_result and isinstance(result.get("tools"), list):
            await asyncio.to_thread(self._sdk.learn_headers, result["tools"])
        return result

    async def _own(self) -> None:
        try:
            with self._scope:
                await self._detect()
        except ClientError as error:
            self._failure = error
        finally:
            self._settled.set()

    async def _detect(self) -> None:
        if self.transport:
            return await self._hold(self.transport)
        looks_like_sse = urlsplit(self._endpoint.url).path.rstrip("/").endswith("/sse")
        try:
            await self._hold("sse" if looks_like_sse else "streamable")
        except WrongTransport as first:
            try:
                await self._hold("streamable" if looks_like_sse else "sse")
            except WrongTransport:
                raise first from None

    async def _hold(self, transport: Transport) -> None:
        try:
            with anyio.fail_after(self._timeout) as deadline:
                async with self._open(transport) as sdk:
                    deadline.deadline = float("inf")
                    self._sdk, self.transport = sdk, transport
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            raise self._explain(error) from None

    @asynccontextmanager
    async def _open(self, transport: Transport) -> AsyncIterator[_RawSession]:
        url, limit = self._endpoint.url, http.MAX_REPLY_BYTES
        # Off the loop, since it reads the system's certificates.
        client = await asyncio.to_thread(
            http.HttpClient, self._endpoint, connections=self._connections + _MOST_ABANDONED
        )
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_close, client)
            read, write = await stack.enter_async_context(
                sse_client(url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=limit)
                if transport == "sse"
                else streamable_http_client(
                    url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
                )
            )
            identity = Implementation(name="higress-mcp-sidecar", version=__version__)
            sdk = await stack.enter_async_context(
                _RawSession(read, write, client_info=identity, message_handler=self._notice)
            )
            # No revision that has `server/discover` has SSE.
            await (sdk.initialize() if transport == "sse" else negotiate_auto(sdk))
            yield sdk

    async def _notice(self, message: object) -> None:
        if isinstance(message, http.RequestFailed):
            self._failure = message.error

    def _explain(self, error: BaseException) -> ClientError:
        endpoint = self._endpoint
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, http.RequestFailed):
            error = error.__cause__
        if isinstance(error, http.RequestFailed):
            return error.error
        if isinstance(error, TimeoutError):
            return timed_out(endpoint, self._timeout)
        if isinstance(error, ConnectionClosedError | httpx2.TransportError) and not isinstance(error, httpx2.SSEError):
            return self._failure or http.dropped(endpoint)
        if isinstance(error, MCPError) and error.code == PARSE_ERROR:
            kind = ClientError if self._sdk else WrongTransport
            return kind(f"{endpoint} sent something that is not JSON-RPC. Check the URL, and the server's log.")
        if isinstance(error, MCPError) and self._sdk:
            return ClientError(f"{endpoint} answered with error {error.code}: {endpoint.quote(error)}", error.code)
        if self._sdk:
            return ClientError(f"The request to {endpoint} failed ({endpoint.quote(error)}).")
        return WrongTransport(
            f"{endpoint} does not answer as an MCP server ({endpoint.quote(error)}). Check the URL's path."
        )


async def _close(client: http.HttpClient) -> None:
    with anyio.CancelScope(shield=True):
        await client.aclose()
