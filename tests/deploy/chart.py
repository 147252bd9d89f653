"""Rendering and installing the chart, and running its pods' commands as processes."""

import base64
import json
import re
import subprocess

import yaml

from tests.harness.programs import ROOT, program

CHART = ROOT / "charts/mcp-sidecar"
PRODUCTION = ("--values", CHART / "values-production.yaml")
PATH = "/mcp-servers/tool-search"


class Objects(list):
    def __init__(self, text):
        super().__init__(filter(None, yaml.safe_load_all(text)))

    def all(self, kind):
        return [item for item in self if item["kind"] == kind]

    def one(self, kind, component="server"):
        [item] = [item for item in self.all(kind) if component_of(item) == component]
        return item


def component_of(item):
    return item["metadata"]["labels"]["app.kubernetes.io/component"]


def container_of(item):
    return item["spec"].get("template", item)["spec"]["containers"][0]


def template(values=None, *options, name="tools", namespace="agents"):
    command = [program("helm"), "template", name, CHART, "--namespace", namespace, *options, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, *options, **release):
    done = template(values, *options, **release)
    assert done.returncode == 0, done.stderr
    return Objects(done.stdout)


class Release:
    """A release on the test cluster, by default in a namespace of its own and with Higress in another."""

    def __init__(self, kube, name="tools", *, namespace=None, higress=None):
        self.kube, self.name = kube, name
        self.namespace, self.higress = kube.namespace(namespace), kube.namespace(higress)
        self.fullname = f"{name}-mcp-sidecar"

    def helm(self, verb, *arguments, **options):
        return self.kube.helm(*verb.split(), self.name, *arguments, "--namespace", self.namespace, **options)

    def install(self, values=None, *options):
        """Install or upgrade, and return what Helm printed."""
        options = (*options, "--values", "-", "--set", f"higress.namespace={self.higress}")
        return self.helm("upgrade --install", CHART, *options, input=json.dumps(values or {})).stdout

    def objects(self):
        return Objects(self.helm("get manifest").stdout + self.helm("get hooks").stdout)

    def get(self, group, resource, name=None):
        """One object, by default the release's own. The name "" gives the list."""
        name = self.fullname if name is None else name
        status, text = self.kube.request("GET", f"{group}/namespaces/{self.namespace}/{resource}/{name}")
        assert status == 200, text
        return json.loads(text)

    def launch(self, container):
        """A container's arguments and environment, as a kubelet would fill them in, with the release's token."""
        env = {"KUBECONFIG": str(self.kube.kubeconfig_for(self.namespace, self.fullname))}
        for variable in container.get("env", ()):
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                data = self.get("/api/v1", "secrets", reference["name"])["data"]
                env[variable["name"]] = base64.b64decode(data[reference["key"]]).decode()
            else:
                env[variable["name"]] = variable["value"]
        return [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], part) for part in container["args"]], env
