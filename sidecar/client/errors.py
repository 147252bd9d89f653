"""How talking to an MCP server fails."""

from sidecar.errors import Fault


class ClientError(Fault):
    """The server could not be asked, or did not answer properly. `code` is its JSON-RPC error, if it sent one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class SessionLost(ClientError):
    """The server turned the request away unread, because it does not know the session. It has restarted."""


class WrongTransport(ClientError):
    """Something answers at the URL, but not in this transport."""


def timed_out(endpoint: object, seconds: float) -> ClientError:
    return ClientError(f"{endpoint} did not answer within {seconds:g} s. Check the server, or allow it longer.")
