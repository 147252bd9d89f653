"""Search speed over HTTP, beside its peers. It needs Linux, wrk, and the Milvus server that the tests use."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed.load import load
from benchmarks.speed.rig import LOCAL, Rig, megabytes
from tests.harness.milvus import MilvusServer
from tests.harness.programs import ROOT, Process, free_port, wait_for

PEERS = Path(__file__).with_name("peers.py")
UNCACHED = {"replyCacheBytes": 0}


def report(case, result=None, comparison=""):
    figures = [f"{result.rate:,.0f}", f"{result.median:.2f}", f"{result.p99:.1f}"] if result else [""] * 3
    print("| " + " | ".join([case, *figures, comparison]) + " |", flush=True)


def against_peer(rig, python, name, argument, **options):
    port = free_port()
    with Process([python, PEERS, name, port, argument], port=port, log_path=rig.folder / f"{name}.log"):
        load(f"http://127.0.0.1:{port}/mcp", rig.queries, **{**options, "seconds": 3, "connections": 1})
        return load(f"http://127.0.0.1:{port}/mcp", rig.queries, **options)


def bare_milvus(rig):
    """From inside the server's network namespace, so that the harness's forwarder is not counted against it."""
    np.save(path := rig.folder / "queries.npy", rig.query_vectors)
    enter = ["nsenter", "--target", str(rig.milvus.popen.pid), "--net"]
    if Path(f"/proc/{rig.milvus.popen.pid}/ns/user").readlink() != Path("/proc/self/ns/user").readlink():
        enter += ["--user", "--preserve-credentials"]
    return float(
        subprocess.check_output([*enter, sys.executable, PEERS, "bare_milvus", rig.table(len(rig.tools)), path])
    )


def alone_beside_milvus(rig, url):
    """In turns, because a virtual machine's speed drifts. The round with the middle ratio is reported."""
    rounds = [(load(url, rig.queries, seconds=2, connections=1), bare_milvus(rig)) for _ in range(9)]
    rounds.sort(key=lambda one: one[0].median / one[1])
    ratios = [f"{alone.median / milvus:.2f}" for alone, milvus in rounds]
    middle = len(rounds) // 2
    alone, milvus = rounds[middle]
    comparison = f"{ratios[middle]} of a bare Milvus search; {ratios[0]} to {ratios[-1]} over {len(rounds)} rounds"
    report("The same, one at a time", alone, comparison)
    report("Bare Milvus search, one at a time", None, f"median {milvus:.2f} ms")


def peers(rig, args):
    size, seconds = len(rig.tools), args.seconds
    theirs = {"tool": "search_tools", "mark": '"isError":false'}  # It finds nothing for some queries.
    fastmcp = against_peer(rig, args.fastmcp, "fastmcp", rig.tools_path, seconds=2 * seconds, **theirs)
    report("FastMCP `BM25SearchTransform`", fastmcp, f"{fastmcp.rate:.1f} a second")

    with rig.serving(size, LOCAL, **UNCACHED) as service:
        url = f"{service.url}/mcp"
        full = load(url, rig.queries, seconds=seconds)
        report("Embedding cached, ranking in full", full, f"{full.rate / fastmcp.rate:.0f} × FastMCP")
        alone_beside_milvus(rig, url)
        local, own = load(url, rig.queries, seconds=seconds, new=True), rig.model_rate()
        report("New queries, local model", local, f"{local.rate / own:.0%} of the model's own {own:.0f} a second")
    with rig.serving(size, rig.api()) as service:
        url = f"{service.url}/mcp"
        repeated = load(url, rig.queries, seconds=seconds)
        new = load(url, rig.queries, seconds=seconds, new=True)
        report("New queries, embedding API on loopback", new, f"{new.rate / fastmcp.rate:.0f} × FastMCP")
    bare = against_peer(rig, sys.executable, "bare_aiohttp", int(repeated.reply_bytes), seconds=seconds)
    report(f"Bare aiohttp, {repeated.reply_bytes / 1000:.0f} KB reply", bare)
    report("Repeated queries", repeated, f"{repeated.rate / bare.rate:.0%} of bare aiohttp")


def scale(rig, args):
    """Refreshes run at their default interval, so each load lasts long enough to meet one."""
    base = {}
    for size in (len(rig.tools), 20_000, 100_000):
        with rig.serving(size, LOCAL, **UNCACHED) as service:
            for connections, label in ((16, ""), (1, ", one at a time")):
                result = load(f"{service.url}/mcp", rig.queries, seconds=max(args.seconds, 10), connections=connections)
                first = base.setdefault(connections, result)
                ratio = first.rate / result.rate if connections > 1 else result.median / first.median
                comparison = f"{ratio:.1f} × the time; longest {result.longest:.0f} ms; {megabytes(service):.0f} MB"
                report(f"{size:,} tools{label}", result, comparison)


def memory(rig, args):
    size, dimensions, rounds = 20_000, 1024, 12
    with rig.serving(size, rig.api(dimensions), refreshSeconds=0.5) as service, rig.milvus.client() as client:
        load(f"{service.url}/mcp", rig.queries, seconds=20, new=True)  # The caches fill up.
        held = []
        for added in range(1, rounds + 1):
            client.insert(rig.table(size, dimensions), [{**rig.row(size + added, dimensions), "created_at": 0}])
            result = load(f"{service.url}/mcp", rig.queries, seconds=2, new=True)
            wait_for(lambda added=added: service.entry("s")["tools"] == size + added, "the new row", 120)
            held.append(megabytes(service))
        comparison = (
            f"{np.median(held[2:7]):.0f} MB over rebuilds 3 to 7, {np.median(held[7:]):.0f} MB over 8 to {rounds}; "
            f"peak {megabytes(service, 'VmHWM'):.0f} MB"
        )
        report("20,000 tools of 1,024 dimensions, new queries, always refreshing", result, comparison)


def main():
    cases = {case.__name__: case for case in (peers, scale, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalog", type=Path, help="a folder with a tools.json and files of queries")
    parser.add_argument("--fastmcp", metavar="PYTHON", help="the Python of a venv that has fastmcp")
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--seconds", type=int, default=8, help="of load for each figure")
    args = parser.parse_args()
    chosen = args.only or list(cases)
    if "peers" in chosen and not args.fastmcp:
        parser.error("--fastmcp is needed: python -m venv DIR && DIR/bin/pip install fastmcp")
    if not shutil.which("wrk"):
        parser.error("wrk is not on PATH")

    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        command = [sys.executable, "-m", "tests.harness.embedding_api", "--port", port]
        with MilvusServer(folder) as milvus, Process(command, port=port, log_path=folder / "api.log", cwd=ROOT):
            rig = Rig(args.catalog.resolve(), folder, milvus, f"http://127.0.0.1:{port}/v1")
            print("| Case | A second | Median, ms | 99th, ms | Comparison |\n|---|--:|--:|--:|---|")
            for case in chosen:
                cases[case](rig, args)


main()
