"""Configuration text to a plan, with no watcher in between."""

from pathlib import Path
from textwrap import dedent, indent

from sidecar.config.layer import Layer
from sidecar.config.plan import make_plan
from sidecar.config.references import Resolver
from sidecar.servers import registry


def plan_of(*texts, before=None, env=None, secrets=None):
    """Each text is a file. With `before`, they are edits of that plan's files."""
    layers = [r.layer for r in before.readings] if before else [Layer(f"{n}.yaml", Path("/etc")) for n in "abc"]
    layers = [layer.read(dedent(text), from_file=True) for layer, text in zip(layers, texts, strict=False)]
    return make_plan(layers, Resolver(env or {}, secrets or {}), registry.model_of, before)


def configmap(text, name="higress-config", namespace="higress-system"):
    head = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}, namespace: {namespace}}}\ndata:\n  higress: |\n"
    return head + indent(dedent(text).lstrip("\n"), "    ")


def messages(findings, level=None):
    return "\n".join(finding.message for finding in findings if level in (None, finding.level))
