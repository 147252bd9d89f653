"""Comparing services of similar speed, in short turns. A machine drifts within the second that wrk needs."""

import itertools
import json
import random
import socket
import time
from collections import deque
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.parse import urlsplit

import numpy as np

from tests.harness.service import tool_call

_HEAD = (
    b"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    b"Accept: application/json, text/event-stream\r\nContent-Length: %d\r\n\r\n"
)
# The first few after a switch are slow on every side, so shorter turns would bring a ratio nearer to 1.
_SEARCHES_A_TURN = 96
_NUMBERS = itertools.count()


def paired_times(services, queries, *, turns, connections, new=False):
    """Return the median milliseconds of a search, with a row for each turn and a column for each service.

    In a turn the services go in random order, and get the same queries. With `new`, a query ends in a number.
    """
    order = random.Random(0)
    upcoming = itertools.cycle(queries)
    times = np.zeros((turns, len(services)))
    with ExitStack() as stack:
        sockets = [[stack.enter_context(_connect(service)) for _ in range(connections)] for service in services]
        for turn in range(turns):
            texts = itertools.islice(upcoming, _SEARCHES_A_TURN)
            requests = [_request(f"{text} {next(_NUMBERS)}" if new else text) for text in texts]
            for column in order.sample(range(len(services)), len(services)):
                times[turn, column] = 1000 * np.median(_send_all(sockets[column], requests))
    return times


def _connect(service):
    return socket.create_connection(("127.0.0.1", urlsplit(service.url).port), timeout=30)


def _request(query):
    body = json.dumps(tool_call("x_higress_tool_search", {"query": query})).encode()
    return _HEAD % len(body) + body


def _send_all(sockets, requests):
    """Keep every socket busy, and return the seconds that each request took."""
    unsent = deque(requests)
    idle = list(sockets)
    waiting = deque()
    seconds = []
    while unsent or waiting:
        while idle and unsent:
            connection = idle.pop()
            waiting.append((connection, time.perf_counter()))
            connection.sendall(unsent.popleft())
        connection, sent_at = waiting.popleft()
        # The clock stops before the reply is parsed. The client's own time would bring every ratio nearer to 1.
        connection.recv(1, socket.MSG_PEEK)
        seconds.append(time.perf_counter() - sent_at)
        _check_reply(connection)
        idle.append(connection)
    return seconds


def _check_reply(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        body = reply.read()
    if reply.status != 200 or b"inputSchema" not in body or b"mcp-sidecar/degraded" in body:
        raise SystemExit(f"A search failed or was degraded (HTTP {reply.status}): {body[-500:]}")
