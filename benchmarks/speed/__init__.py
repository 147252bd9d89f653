"""Search speed over HTTP, beside its peers: `python -m benchmarks.speed DATA --fastmcp PYTHON`."""
