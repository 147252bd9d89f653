"""Who may use the console. It shows every tool and searches as any consumer, so it is for operators alone."""

import base64
import hashlib
import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from sidecar.transport.origins import is_loopback

TOKEN_VARIABLE = "MCP_SIDECAR_ADMIN_TOKEN"

# Not all of 127/8: Istio's sidecar hands over other pods' requests from 127.0.0.6.
_OWN_MACHINE = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP")


def admit(request: web.Request, token: str) -> None:
    """Raise the refusal, if there is one."""
    # A browser that was given the token adds it to another site's requests too.
    if request.path != "/" and request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise web.HTTPForbidden(text="The console's API answers only its own page.\n")
    if token and hmac.compare_digest(_digest(_offered(request)), _digest(token.encode(errors="surrogateescape"))):
        return
    is_local = request.remote in _OWN_MACHINE and not any(name in request.headers for name in _PROXY_HEADERS)
    # Another site can point its own name at 127.0.0.1, but cannot change Host.
    if is_local and is_loopback(_host(request)):
        return
    if token:
        raise web.HTTPUnauthorized(
            text=f"Give {TOKEN_VARIABLE} as the password, with any user name, or as a Bearer token.\n",
            headers={"WWW-Authenticate": 'Basic realm="mcp-sidecar console", charset="UTF-8"'},
        )
    how = "to a Host of localhost or 127.0.0.1" if is_local else "on loopback (`kubectl port-forward`)"
    raise web.HTTPForbidden(text=f"The console answers only {how}, unless {TOKEN_VARIABLE} is set.\n")


def _offered(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


def _host(request: web.Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
    except ValueError:
        return ""


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
