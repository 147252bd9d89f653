import subprocess

import pytest
import yaml

from scripts.render_manifests import MANIFESTS, generated_files, render, render_example
from tests.deploy.chart import Objects, container_of
from tests.harness.programs import program
from tests.harness.service import cli

EXAMPLES = sorted(MANIFESTS.glob("examples/*"))
each_example = pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)


def test_the_manifests_are_what_the_chart_renders():
    files = generated_files()
    saved = {path: path.read_text() for path in {*files, *MANIFESTS.glob("base/*")}}
    assert saved == files, "run `make manifests`"


def test_kubectl_applies_the_manifests(kube):
    kube.namespace("higress-system")
    applied = kube.kubectl("apply", "--kustomize", MANIFESTS, "--dry-run=server", "--validate=strict")
    assert len(applied.stdout.splitlines()) == len(render())


@each_example
def test_an_example_gives_the_same_with_kustomize_as_with_helm(folder):
    built = Objects(subprocess.check_output([program("kubectl"), "kustomize", folder], text=True))
    chart = render_example(folder, "--set", "image.repository=registry.example.com/higress-mcp-sidecar")
    layer, *files = built.all("ConfigMap")
    assert layer["metadata"] == chart["ConfigMap"]["metadata"]
    assert yaml.safe_load(layer["data"]["higress"]) == yaml.safe_load(chart.pop("ConfigMap")["data"]["higress"])
    assert {item["kind"]: item for item in built if item["kind"] != "ConfigMap"} == chart
    mounted = chart["Deployment"]["spec"]["template"]["spec"]["volumes"][-1]["configMap"]["name"]
    assert [item["metadata"]["name"] for item in files] == [mounted] * (folder / "tools.json").exists()


@each_example
def test_an_example_passes_the_check_that_its_pod_would_run(kube, folder):
    namespace, higress = kube.namespace(), folder / "higress-config.yaml"
    kube.put_configmap(namespace, "higress-config", higress.read_text() if higress.exists() else "mcpServer: {}")
    kube.put_configmap(namespace, "mcp-sidecar", (folder / "config.yaml").read_text())
    for name, key in [("embedding", "apiKey"), ("milvus", "password"), ("agent-keys", "team-a")]:
        kube.put_secret(namespace, name, {key: f"the-{name}-credential"})
    line = container_of(render()["Deployment"])["env"][1]["value"].replace("higress-system", namespace)
    done = cli("check", "--offline", env={"MCP_SIDECAR_ARGS": line, "KUBECONFIG": str(kube.kubeconfig)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Higress lets traffic through" in done.stdout
    assert "warning" not in done.stdout.lower().replace("0 warnings", "")
