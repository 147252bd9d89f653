"""The MCP servers that Higress fronts, as far as its configuration shows them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FrontedServer:
    name: str  # Unique, and fit to prefix tool names.
    path: str  # The whole path to connect to, below the gateway's address.
    host: str | None = None  # The Host header that the gateway routes it by.
    transport: Literal["streamable", "sse"] | None = None


@dataclass(frozen=True)
class Fronted:
    servers: tuple[FrontedServer, ...] = ()
    unusable: tuple[str, ...] = ()  # A sentence for each rule that gives no address.
    complete: bool = True  # False while some of the configuration cannot be read: absence then proves nothing.
