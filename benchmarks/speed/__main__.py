"""Search speed over HTTP, beside its peers. It needs Linux, wrk, and the Milvus server that the tests use."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.load import CONNECTIONS, load
from benchmarks.speed.paired import paired_times
from benchmarks.speed.rig import LOCAL, UNCACHED, Rig, megabytes
from tests.harness.milvus import MilvusServer
from tests.harness.programs import ROOT, Process, free_port, wait_for
from tests.harness.service import fetch, tool_call

PEERS = Path(__file__).with_name("peers.py")
JSON = "application/json"
EXAMPLES = 50_000


def report(case, result, comparison):
    print(f"| {case} | {result.rate:,.0f} | {result.median:.2f} | {result.p99:.1f} | {comparison} |", flush=True)


@contextmanager
def peer(rig, python, name, argument):
    port = free_port()
    with Process([python, PEERS, name, port, argument], port=port, log_path=rig.folder / f"{name}.log"):
        yield f"http://127.0.0.1:{port}/mcp"


def fastmcp_rate(url, queries):
    """It answers all the connections together, seconds apart, so a count would leave out the work in hand."""
    # The search waits for what the last load left behind, or for the index to be built.
    settle = partial(fetch, url, tool_call("search_tools", {"query": "x"}), {"Content-Type": JSON, "Accept": JSON})
    settle()
    result = load(url, queries, seconds=8, tool="search_tools", mark='"isError":false')  # It may find nothing.
    settle()
    return max(result.rate, CONNECTIONS / result.median * 1000)


def bare_milvus(rig):
    """From inside the server's network namespace, so that the harness's forwarder is not counted against it."""
    np.save(path := rig.folder / "queries.npy", rig.query_vectors)
    enter = ["nsenter", "--target", str(rig.milvus.popen.pid), "--net"]
    if Path(f"/proc/{rig.milvus.popen.pid}/ns/user").readlink() != Path("/proc/self/ns/user").readlink():
        enter += ["--user", "--preserve-credentials"]
    return float(
        subprocess.check_output([*enter, sys.executable, PEERS, "bare_milvus", rig.table(len(rig.tools)), path])
    )


def in_turns(rounds, case, ours, theirs, ratio, words):
    """A virtual machine's speed drifts, so the two sides take turns. The round with the middle ratio is reported."""
    pairs = sorted(((ours(), theirs()) for _ in range(rounds)), key=lambda pair: ratio(*pair))
    least, middle, most = (ratio(*pairs[at]) for at in (0, rounds // 2, -1))
    result, their_figure = pairs[rounds // 2]
    report(case, result, words.format(ratio=middle, peer=their_figure, least=least, most=most))


def peers(rig, args):
    size = len(rig.tools)
    turns = partial(in_turns, args.rounds)

    def ours(service, **options):
        return lambda: load(f"{service.url}/mcp", rig.queries, seconds=args.seconds, **options)

    def by_rate(result, rate):
        return result.rate / rate

    with (
        peer(rig, args.fastmcp, "fastmcp", rig.tools_path) as fastmcp,
        rig.serving(size, LOCAL, **UNCACHED) as local,
        rig.serving(size, rig.api()) as remote,
    ):
        slow = partial(fastmcp_rate, fastmcp, rig.queries)
        words = "{ratio:.0f} × FastMCP's {peer:.1f} a second ({least:.0f} to {most:.0f})"
        turns("Embedding cached, ranking in full", ours(local), slow, by_rate, words)
        turns("New queries, embedding API on loopback", ours(remote, new=True), slow, by_rate, words)

        words = "{ratio:.2f} of a bare Milvus search's {peer:.2f} ms ({least:.2f} to {most:.2f})"
        alone, milvus = ours(local, connections=1), partial(bare_milvus, rig)
        turns("Embedding cached, one at a time", alone, milvus, lambda result, ms: result.median / ms, words)

        words = "{ratio:.0%} of the model's own {peer:.0f} a second ({least:.0%} to {most:.0%})"
        turns("New queries, local model", ours(local, new=True), rig.model_rate, by_rate, words)

        words = "{ratio:.0%} of bare aiohttp's {peer:,.0f} a second ({least:.0%} to {most:.0%})"
        with peer(rig, sys.executable, "bare_aiohttp", int(ours(remote)().reply_bytes)) as bare:
            turns("Repeated queries", ours(remote), lambda: load(bare, rig.queries, seconds=2).rate, by_rate, words)


def scale(rig, args):
    """Refreshes run at their default interval, so by default each load lasts long enough to meet one."""
    base = {}
    for size in (len(rig.tools), *args.sizes):
        with rig.serving(size, LOCAL, **UNCACHED) as service:
            for connections, label in ((CONNECTIONS, ""), (1, ", one at a time")):
                result = load(f"{service.url}/mcp", rig.queries, seconds=args.scale_seconds, connections=connections)
                first = base.setdefault(connections, result)
                ratio = first.rate / result.rate if connections > 1 else result.median / first.median
                comparison = f"{ratio:.1f} × the time; longest {result.longest:.0f} ms; {megabytes(service):.0f} MB"
                report(f"{size:,} tools{label}", result, comparison)


def examples(rig, args):
    """The same catalog with many learned examples, with none yet, and with learning off."""
    size = len(rig.tools)
    rig.fill_examples(size, EXAMPLES, "taught")
    cases = {
        "Embedding cached": {"connections": CONNECTIONS, "turns": 400},
        "Embedding cached, one at a time": {"connections": 1, "turns": 400},
        "New queries, local model, one at a time": {"connections": 1, "new": True, "turns": 40},
    }
    with (
        rig.serving(size, LOCAL, "taught", learn=True, **UNCACHED) as taught,
        rig.serving(size, LOCAL, learn=True, **UNCACHED) as untaught,
        rig.serving(size, LOCAL, **UNCACHED) as plain,
    ):
        wait_for(lambda: taught.entry("s")["examples"]["learned"] == EXAMPLES, "the examples to be read", 300)
        more = megabytes(taught) - megabytes(untaught)
        for case, options in cases.items():
            times = paired_times([taught, untaught, plain], rig.queries, **options)
            for column, label in ((1, "no examples"), (2, "learning off")):
                ratios = times[:, 0] / times[:, column]
                fifths = [np.median(part) for part in np.array_split(ratios, 5)]
                comparison = f"{np.median(ratios):.2f} × the time with {label} ({min(fifths):.2f} to {max(fifths):.2f})"
                print(f"| {case} | | {np.median(times[:, 0]):.2f} | | {comparison} |", flush=True)
        print(f"| {EXAMPLES:,} examples | | | | {more:.0f} MB more |")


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
    cases = {case.__name__: case for case in (peers, scale, examples, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalog", type=Path, help="a folder with a tools.json and files of queries")
    parser.add_argument("--fastmcp", metavar="PYTHON", help="the Python of a venv that has fastmcp")
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--seconds", type=int, default=4, help="of load in each round against a peer")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns the service and each peer take")
    parser.add_argument("--scale-seconds", type=int, default=10, help="of load on each size of catalog")
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 100_000], metavar="N", help="in tools")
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
