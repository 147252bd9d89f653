import pytest
import yaml

from sidecar.config.discovery import discover
from sidecar.config.fronted import FrontedServer
from sidecar.config.higress import gateway_findings
from sidecar.config.kubernetes import Observation
from tests.harness.plans import configmap, messages, plan_of

CONFIG = {"vector": {"type": "milvus", "host": "m", "port": 19530}, "embedding": {"apiKey": "k"}}
SEARCH = {"name": "search", "type": "tool-search", "path": "/mcp/search", "config": CONFIG}


def rule(path="/mcp", upstream="", kind="prefix", domain="*"):
    return {"match_rule_domain": domain, "match_rule_path": path, "match_rule_type": kind, "upstream_type": upstream}


def layered(higress, ours=(SEARCH,)):
    section = {"enable": True, "sse_path_suffix": "/sse"} | higress
    own = yaml.safe_dump({"mcpServer": {"enable": True, "servers": list(ours)}})
    return plan_of(configmap(yaml.safe_dump({"mcpServer": section})), own)


@pytest.mark.parametrize(
    ("higress", "ours", "level", "expected"),
    [
        ({"enable": False, "servers": [SEARCH], "match_list": [rule()]}, [], "ok", "lets traffic through"),
        ({}, [SEARCH], "ok", "lets traffic through"),
        ({"match_list": [rule("/other")]}, [SEARCH], "ok", "lets traffic through"),
        ({"match_list": [rule(upstream="sse"), rule()]}, [SEARCH], "ok", "lets traffic through"),
        ({"match_list": [rule(domain="a.com")]}, [SEARCH | {"domain_list": ["b.com"]}], "ok", "lets traffic through"),
        ({"match_list": [rule()]}, [SEARCH], "warning", "holds SSE streams itself"),
        ({"match_list": [rule(upstream="streamable")]}, [SEARCH], "warning", "only a stub"),
        ({"servers": [SEARCH]}, [], "warning", "Either set `mcpServer.enable: false`"),
        ({"servers": [SEARCH]}, [SEARCH], "warning", "Delete that entry"),
        ({"servers": [SEARCH | {"type": "rag", "path": "/mcp/s"}]}, [SEARCH], "warning", "not begin with /mcp/s."),
        ({"servers": [SEARCH | {"access": {"consumers": []}}]}, [], "error", "open to anyone"),
    ],
)
def test_each_way_of_living_beside_higress_is_told_apart(higress, ours, level, expected):
    [finding] = gateway_findings(layered(higress, ours))
    assert finding.level == level
    assert finding.message.startswith("/mcp/search: ")
    assert expected in finding.message


def test_higress_answering_a_routed_path_is_an_error():
    assert "Higress answers" in messages(gateway_findings(layered({"servers": [SEARCH]}, []), routes=["/mcp"]), "error")


@pytest.mark.parametrize(
    "change",
    [
        {"type": "echo", "config": {}},
        {"config": CONFIG | {"embedding": {"provider": "local"}}},
        {"config": CONFIG | {"vector": CONFIG["vector"] | {"port": "19530"}}},
    ],
)
def test_an_entry_that_higress_cannot_parse_reaches_us_but_harms_older_versions(change):
    findings = list(gateway_findings(layered({"servers": [SEARCH | change]}, [])))
    assert "drop all their own servers" in messages(findings, "warning")
    assert "lets traffic through" in messages(findings, "ok")


@pytest.mark.parametrize(
    ("higress", "options", "expected"),
    [
        ({"sse_path_suffix": ""}, {}, "Higress rejects its own SSE filter"),
        ({"match_list": [rule("/x") | {"enable_path_rewrite": True}]}, {}, "only with `upstream_type: sse`"),
        ({"enable": False, "servers": [SEARCH | {"path": "/b"}], "match_list": [rule("/x")]}, {}, "reaches /b, so"),
        ({}, {"routes": ["/mcp/sea"]}, "routes.paths"),
        ({}, {"replicas": 2}, "mcpServer.redis is not set"),
    ],
)
def test_other_traps_are_warned_of(higress, options, expected):
    assert expected in messages(gateway_findings(layered(higress), **options), "warning")


def test_discovery_finds_fronted_servers_but_never_ourselves():
    rules = [
        rule("/mcp/github/"),
        rule("/mcp/pg"),
        rule("/old/github", "sse", domain="old.example.com"),
        rule("/maps/mcp", "streamable", "exact"),
        rule("/mcp/search"),
        rule("/v[0-9]", kind="regex"),
        rule("/wild", domain="*.example.com"),
    ]
    plan = layered({"match_list": rules, "servers": [{"name": "orders db", "type": "database", "path": "/mcp/pg"}]})
    prefix = "higress.io/mcp-server"
    annotations = {prefix: "true", f"{prefix}-match-rule-type": "prefix", f"{prefix}-match-rule-value": "/mcp/crm"}
    fronted = discover(plan, Observation({"crm": {"metadata": {"annotations": annotations}}, "web": {"metadata": {}}}))
    assert fronted.servers == (
        FrontedServer("orders-db", "/mcp/pg"),
        FrontedServer("crm", "/mcp/crm"),
        FrontedServer("github", "/mcp/github"),
        FrontedServer("old-github", "/old/github/sse", "old.example.com", "sse"),
        FrontedServer("maps", "/maps/mcp"),
    )
    assert [text.split()[0] for text in fronted.unusable] == ["mcpServer.match_list[5]", "mcpServer.match_list[6]"]
    assert fronted.complete
    assert not discover(plan, Observation(problem="forbidden")).complete
