"""Other people's clients: the official conformance suite and the TypeScript SDK."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.harness.mcp import echo
from tests.harness.programs import SEARCH_PATH, TOOLS, program
from tests.harness.service import Service, write_config

SCENARIOS = {
    "2025-06-18": ["server-initialize", "ping", "tools-list"],
    "2025-11-25": ["server-initialize", "ping", "tools-list", "tools-call-simple-text", "dns-rebinding-protection"],
    "2026-07-28": [
        "tools-list",
        "tools-call-simple-text",
        "dns-rebinding-protection",
        "http-header-validation",
        "http-custom-header-server-validation",
        "server-stateless",
    ],
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    program("conformance")
    folder = tmp_path_factory.mktemp("conformance")
    config = write_config(folder / "config.yaml", {"name": "c", "type": "conformance", "path": "/c"}, echo())
    with Service(folder, "--config", config) as running:
        yield running


def node(*command, cwd):
    env = {**os.environ, "PATH": SEARCH_PATH, "NODE_PATH": str(TOOLS / "npm/node_modules")}
    result = subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("version", "scenario"), [(v, name) for v, names in SCENARIOS.items() for name in names])
def test_an_official_scenario_passes(service, version, scenario, tmp_path):
    options = ["--url", f"{service.url}/c", "--spec-version", version, "--scenario", scenario]
    output = node(program("conformance"), "server", *options, cwd=tmp_path)
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", output), output


def test_the_typescript_client_works_on_both_transports(service, tmp_path):
    output = node(
        program("node"), Path(__file__).with_name("typescript_client.cjs"), f"{service.url}/echo", cwd=tmp_path
    )
    assert json.loads(output) == [["echo", "你好", -32602]] * 2
