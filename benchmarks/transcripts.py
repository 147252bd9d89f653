"""Time `search_embeddings` over HTTP, beside the bare SQL that it must run: `python -m benchmarks.transcripts`."""

import argparse
import json
import re
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import libsql
import numpy as np
import orjson

from tests.harness.embedding_api import EmbeddingApi, bag_of_words
from tests.harness.programs import wait_for
from tests.harness.service import Service, fetch, tool_call, write_config
from tests.harness.sqld import Sqld

QUESTION = "how do tides work"
BARE = """SELECT episode_title, segment_text, start_time, end_time, vector_distance_cos(embedding, ?1) AS distance
FROM {rows} JOIN transcripts t ON t.id = e.transcript_id ORDER BY distance LIMIT 5"""
CASES = {
    "blobs": "File, blobs",
    "json": "File, JSON arrays",
    "index": "File, vector index",
    "sqld": "`sqld` on loopback, blobs",
}


def fill(connection, case, segments, dimensions):
    column = "TEXT" if case == "json" else f"F32_BLOB({dimensions})"
    connection.execute(
        "CREATE TABLE transcripts (id INTEGER PRIMARY KEY, episode_title, segment_text, start_time, end_time)"
    )
    connection.execute(f"CREATE TABLE embeddings (id INTEGER PRIMARY KEY, transcript_id INTEGER, embedding {column})")
    random = np.random.default_rng(0)
    for start in range(0, segments, 500):
        rows = range(start, min(start + 500, segments))
        texts, vectors = [], []
        for n, vector in zip(rows, random.standard_normal((len(rows), dimensions), dtype=np.float32), strict=True):
            texts += [n, f"Episode {n // 200}", f"Segment {n}. " + "Some spoken words. " * 12, n * 20.0, n * 20.0 + 20]
            as_json = case == "json" and orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY).decode()
            vectors += [n, n, as_json or vector.tobytes()]
        connection.execute(f"INSERT INTO transcripts VALUES {', '.join(['(?,?,?,?,?)'] * len(rows))}", tuple(texts))
        connection.execute(f"INSERT INTO embeddings VALUES {', '.join(['(?,?,?)'] * len(rows))}", tuple(vectors))
    if case == "index":
        options = "'compress_neighbors=float1bit', 'max_neighbors=20', 'insert_l=20'"
        connection.execute(f"CREATE INDEX embeddings_vector_idx ON embeddings(libsql_vector_idx(embedding, {options}))")


def post(client, body):
    """On a bare socket, because an HTTP library's own time would count as the server's."""
    client.sendall(b"POST /talks HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    head, _, reply = client.recv(65_536).partition(b"\r\n\r\n")
    length = int(re.search(rb"Content-Length: (\d+)", head)[1])
    return reply + (client.recv(length - len(reply), socket.MSG_WAITALL) if len(reply) < length else b"")


def measure(case, segments, args, api):
    """The median milliseconds of the bare SQL and of our search, and the median of their difference in each round."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sqld = stack.enter_context(Sqld(folder)) if case == "sqld" else None
        url, token = (sqld.url, sqld.token) if sqld else (str(folder / "talks.db"), "")
        with closing(libsql.connect(url, auth_token=token, isolation_level=None)) as connection:
            fill(connection, case, segments, args.dimensions)
        config = {"database": {"url": url, "authToken": token}, "embedding": api.config(dimensions=args.dimensions)}
        entry = {"name": "talks", "type": "embedding-search", "path": "/talks", "config": config}
        service = stack.enter_context(Service(folder, "--config", write_config(folder / "config.yaml", entry)))
        service.wait_state("talks", "serving")
        if case != "index":
            wait_for(lambda: 'operation="survey"' in fetch(f"{service.admin}/metrics")[1], "the start-up scan", 600)
        client = stack.enter_context(socket.create_connection(("127.0.0.1", service.mcp_port)))
        connection = stack.enter_context(closing(libsql.connect(url, auth_token=token)))
        indexed = "vector_top_k('embeddings_vector_idx', ?1, 5) k JOIN embeddings e ON e.rowid = k.id"
        sql = BARE.format(rows=indexed if case == "index" else "embeddings e")
        vector = bag_of_words(QUESTION, args.dimensions).tobytes()
        body = json.dumps(tool_call("search_embeddings", {"question": QUESTION, "min_score": 0})).encode()

        def both():
            began = time.perf_counter()
            expected = connection.execute(sql, (vector,)).fetchall()
            between = time.perf_counter()
            reply = post(client, body)
            ended = time.perf_counter()
            found = json.loads(json.loads(reply)["result"]["content"][0]["text"])
            # The index is approximate, and starts each search at a random row.
            assert case == "index" or found[0]["segment_text"] == expected[0][1]
            return (between - began) * 1000, (ended - between) * 1000

        both()  # The question's embedding is cached from here on, so the API's time is left out.
        rounds, deadline = [], time.monotonic() + args.seconds
        while len(rounds) < 7 or time.monotonic() < deadline:
            rounds.append(both())
    return [statistics.median(column) for column in zip(*((a, b, b - a) for a, b in rounds), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--segments", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dimensions", type=int, default=384)
    parser.add_argument("--seconds", type=float, default=5, help="of measuring, for each row")
    args = parser.parse_args()
    print("| Database | Segments | Bare SQL | Over HTTP | Our share |\n|---|--:|--:|--:|--:|")
    with EmbeddingApi(record=False) as api:
        for case in args.cases:
            for segments in args.segments:
                bare, ours, share = measure(case, segments, args, api)
                cells = f"{bare:,.1f} ms | {ours:,.1f} ms | {share:,.1f} ms ({share / bare:.0%})"
                print(f"| {CASES[case]} | {segments:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
