"""Write manifests/base from the chart, and each example's kustomization from what its config.yaml changes."""

import subprocess
from pathlib import Path

import yaml

from tests.harness.programs import ROOT, program

CHART, MANIFESTS = ROOT / "charts/mcp-sidecar", ROOT / "manifests"
HEADER = "# Written from the chart by `make manifests`. To change it, use an overlay like those in examples/.\n"
EXAMPLE_HEADER = "# Written by `make manifests`. In your own copy, keep the Role's Secrets in step with config.yaml.\n"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data):
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _dump(document) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120)


def render(*options) -> dict[str, dict]:
    """The chart's objects by kind, without the labels that would claim them for Helm."""
    command = [program("helm"), "template", "mcp-sidecar", CHART, "--namespace", "higress-system", "--skip-tests"]
    text = subprocess.run([*command, *options], check=True, stdout=subprocess.PIPE, text=True).stdout
    objects = {}
    for item in filter(None, yaml.safe_load_all(text)):
        if item["metadata"]["name"] == "mcp-sidecar-files":
            continue  # An overlay generates its own.
        del item["metadata"]["labels"]["helm.sh/chart"], item["metadata"]["labels"]["app.kubernetes.io/managed-by"]
        assert objects.setdefault(item["kind"], item) is item, f"the chart rendered two of kind {item['kind']}"
    return objects


def render_example(folder: Path, *options) -> dict[str, dict]:
    files = [f"--set-file=files.tools\\.json={path}" for path in folder.glob("tools.json")]
    return render("--values", folder / "config.yaml", *files, *options)


def _kustomization(**fields) -> dict:
    return {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", **fields}


def _overlay(folder: Path, base: dict[str, dict]) -> dict:
    maps = [{"name": "mcp-sidecar", "behavior": "replace", "files": ["higress=config.yaml"]}]
    if (folder / "tools.json").exists():
        maps.append({"name": "mcp-sidecar-files", "files": ["tools.json"]})
    overlay = _kustomization(
        namespace="higress-system",
        resources=["../../base"],
        images=[{"name": "higress-mcp-sidecar", "newName": "registry.example.com/higress-mcp-sidecar"}],
        # The service watches its ConfigMap by name, so the name must not carry a hash.
        generatorOptions={"disableNameSuffixHash": True},
        configMapGenerator=[{"namespace": "higress-system", **entry} for entry in maps],
    )
    rules = render_example(folder)["Role"]["rules"]
    if added := [rule for rule in rules if rule not in base["Role"]["rules"]]:
        patch = _dump([{"op": "add", "path": "/rules/-", "value": rule} for rule in added])
        overlay["patches"] = [{"target": {"kind": "Role", "name": "mcp-sidecar"}, "patch": patch}]
    return overlay


def generated_files() -> dict[Path, str]:
    base = render()
    documents = {f"{kind.lower()}.yaml": item for kind, item in base.items()}
    documents["kustomization.yaml"] = _kustomization(resources=sorted(documents))
    files = {MANIFESTS / "base" / name: HEADER + _dump(document) for name, document in documents.items()}
    for config in MANIFESTS.glob("examples/*/config.yaml"):
        files[config.with_name("kustomization.yaml")] = EXAMPLE_HEADER + _dump(_overlay(config.parent, base))
    return files


if __name__ == "__main__":
    files = generated_files()
    for stale in set((MANIFESTS / "base").iterdir()) - set(files):
        stale.unlink()
    for path, text in files.items():
        path.write_text(text)
