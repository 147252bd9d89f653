"""The HTTP client under the SDK's transports. It bounds replies, and says plainly why a request failed.

Left alone, the SDK reports every HTTP status as one error, and on SSE a refused POST leaves each later call hanging.
"""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

import anyio
import httpx2
import orjson
from mcp.client._message_kind import MESSAGE_KIND_EXTENSION, SSE_TRANSPORT_EXTENSION
from mcp.shared._httpx_utils import next_request_within_origin, redirect_location
from mcp.shared._per_request_error import PerRequestError

from sidecar import __version__
from sidecar.client.endpoint import Endpoint
from sidecar.client.errors import ClientError, SessionLost, WrongTransport

MAX_REPLY_BYTES = 32 * 1024 * 1024
_COURTESY_SECONDS = 1  # For a cancellation or a goodbye, which must not hold up anything else.
_DRAIN_SECONDS = 0.05
_ENDPOINT = re.compile(rb"^event: ?endpoint\r?\n(?:.+\n)*?data: ?(\S+)\s", re.M)
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.I)


class RequestFailed(PerRequestError):
    """Carries an error through the SDK to the one request that it concerns."""

    def __init__(self, error: ClientError) -> None:
        super().__init__(str(error))
        self.error = error


class _TooLarge(RequestFailed, httpx2.RequestError):
    """While it reads a stream, the SDK passes on only the HTTP library's errors."""

    def __init__(self, endpoint: Endpoint) -> None:
        limit = f"the limit of {MAX_REPLY_BYTES >> 20} MiB"
        super().__init__(ClientError(f"{endpoint} sent a reply over {limit}. Have it send less."))


class _Body(httpx2.AsyncByteStream):
    """A decoded body in whole lines, none of them over the limit."""

    def __init__(self, response: httpx2.Response, endpoint: Endpoint) -> None:
        self._response, self._endpoint = response, endpoint
        self._chunks = response.aiter_bytes()
        self._is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")

        self._opening = b""

    async def check_opening(self) -> None:
        """The SDK hangs if an SSE stream breaks before its `endpoint` event, or that event names another origin."""
        while self._is_stream and not (found := _ENDPOINT.search(self._opening)) and len(self._opening) < 65_536:
            if (chunk := await anext(self._chunks, None)) is None:
                break
            self._opening += chunk
        url = str(self._response.url)
        if not (self._is_stream and found):
            raise RequestFailed(
                WrongTransport(f"{self._endpoint} does not answer as an MCP server (no endpoint event). Check the URL.")
            )
        named = urlsplit(urljoin(url, found[1].decode(errors="replace")))
        if named[:2] != urlsplit(url)[:2]:
            raise RequestFailed(
                ClientError(
                    f"{self._endpoint} wants its messages sent to another host, {self._endpoint.quote(named.netloc)}. "
                    "Have the server name a relative endpoint, or use that host's URL."
                )
            )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._opening
        held = bytearray()
        async for chunk in self._chunks:
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1 if self._is_stream else 0
            if len(held) + len(chunk) > MAX_REPLY_BYTES:
                raise _TooLarge(self._endpoint)
            if end:
                yield _mended(bytes(held) + chunk[:end])
                held.clear()
            held += chunk[end:]
        yield _mended(bytes(held))

    async def aclose(self) -> None:
        # The SDK stops reading at the reply, just short of the end, and a connection left so cannot be used again.
        try:
            if self._is_stream and self._response.request.method == "POST":
                with anyio.move_on_after(_DRAIN_SECONDS), suppress(httpx2.HTTPError, RuntimeError):
                    await anext(self._chunks, None)
        finally:
            await self._response.aclose()


def _mended(data: bytes) -> bytes:
    """A server that cuts a string inside an emoji writes half a surrogate pair, which would cost the whole reply."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


class HttpClient(httpx2.AsyncClient):
    def __init__(self, endpoint: Endpoint, *, connections: int) -> None:
        super().__init__(
            headers={"User-Agent": f"higress-mcp-sidecar/{__version__}"},
            timeout=None,  # The connection has a deadline for each whole request.
            limits=httpx2.Limits(max_connections=connections, max_keepalive_connections=connections),
            max_redirects=5,
        )
        self.headers.update(endpoint.headers)
        self._endpoint = endpoint

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method == "GET" and "mcp-session-id" in request.headers and "last-event-id" not in request.headers:
            # We listen for no notifications, so the stream for them would only hold a connection.
            return httpx2.Response(405, request=request)
        kind = request.extensions.get(MESSAGE_KIND_EXTENSION)
        if kind == "background" or request.method == "DELETE":
            with anyio.move_on_after(_COURTESY_SECONDS), suppress(RequestFailed):
                return await self._exchange(request, options)
            return httpx2.Response(204, request=request)
        return await self._exchange(request, options)

    async def _exchange(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        endpoint = self._endpoint
        try:
            raw = await super().send(request, **options)
            headers = [(name, value) for name, value in raw.headers.raw if name.lower() != b"content-encoding"]
            body = _Body(raw, endpoint)
            response = httpx2.Response(raw.status_code, headers=headers, stream=body, request=request)
            response.next_request = raw.next_request
            if response.is_success and request.method == "GET" and "last-event-id" not in request.headers:
                await body.check_opening()
            if response.is_success or next_request_within_origin(response):
                return response
            try:
                await response.aread()
            finally:
                await response.aclose()
        except _TooLarge:
            raise
        except httpx2.ConnectError as error:
            advice = "Check the URL, and that the server is up."
            raise RequestFailed(
                ClientError(f"{endpoint} cannot be reached ({endpoint.quote(error)}). {advice}")
            ) from None
        except httpx2.RequestError:
            raise RequestFailed(dropped(endpoint)) from None
        if refusal := self._refusal(request, response):
            raise RequestFailed(refusal)
        return response

    def _refusal(self, request: httpx2.Request, response: httpx2.Response) -> ClientError | None:
        """None if the SDK makes good sense of this status by itself."""
        endpoint, status = self._endpoint, response.status_code
        if location := redirect_location(response):
            return ClientError(
                f"{endpoint} redirects to {endpoint.quote(location)}, which is not followed. "
                "If that is the server you mean, use its URL."
            )
        if request.headers.get("mcp-method") == "server/discover" and status != 401:
            return None  # A server from before 2026 refuses this probe in any way it likes.
        words = _json_rpc_message(response.content)
        text = "" if response.text.lstrip().startswith("<") else response.text[:1000]
        said = f"HTTP {status}: {endpoint.quote(words or text)}" if words or text else f"HTTP {status}"
        if status in (401, 403):
            return ClientError(f"{endpoint} refused our credentials ({said}). Check the headers or token it is sent.")
        on_sse = bool(request.extensions.get(SSE_TRANSPORT_EXTENSION))
        # The protocol says 404. Servers that follow the TypeScript SDK's example say 400.
        unknown = status == 404 or (status == 400 and re.search(r"session.?id", text, re.I))
        if unknown and (on_sse or "mcp-session-id" in request.headers):
            return SessionLost(f"{endpoint} forgot our session ({said}). If it has replicas, route by session.")
        if words and not on_sse and request.method == "POST" and b'"initialize"' not in request.content:
            return None
        if status in (400, 404, 405, 406, 415):
            return WrongTransport(f"{endpoint} does not answer as an MCP server ({said}). Check the URL's path.")
        return ClientError(f"{endpoint} is failing ({said}). Try again later, or see the server's log.")


def dropped(endpoint: Endpoint) -> ClientError:
    return ClientError(
        f"{endpoint} closed the connection before it answered. The request may have run, so it was not sent again."
    )


def _json_rpc_message(body: bytes) -> str:
    try:
        reply = orjson.loads(body)
        return str(reply["error"]["message"]) if "jsonrpc" in reply else ""
    except (ValueError, LookupError, TypeError):
        return ""
