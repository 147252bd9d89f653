import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.pin_constraints import EXTRAS, declared, required
from tests.harness.programs import ROOT, wait_for


def test_constraints_pin_every_declared_dependency_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()[1:]
    assert [line for line in lines if not re.fullmatch(r"[\w-]+==[\w.]+", line)] == [], "only names and versions"
    pins = dict(line.split("==") for line in lines)
    for requirement in map(Requirement, declared(EXTRAS)):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin is not None, f"{requirement}: run `make constraints`"
        assert pin in requirement.specifier, f"{requirement}: run `make constraints`"


def test_the_demo_is_served_from_a_wheel_outside_the_checkout(tmp_path, serve):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, cwd=tmp_path)  # The wheel is built from the sdist, so both are whole.
    [wheel] = tmp_path.glob("dist/*.whl")

    # Linking in only the declared dependencies spares a download, and still shows up one that is not declared.
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in required().values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__", *os.listdir(packages)}:
            (packages / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", wheel], check=True)

    service = serve("--demo", command=[folder / "bin/mcp-sidecar"], env={"PYTHONPATH": ""})
    assert (tmp_path / "mcp-sidecar-demo").is_dir()
    [entry] = wait_for(lambda: [e for e in service.status()["servers"] if e["tools"] and e["state"] == "serving"])
    result = service.call(entry["path"], "x_higress_tool_search", {"query": "will it rain tomorrow", "topK": 3})
    assert any("weather" in tool["name"] for tool in json.loads(result["content"][0]["text"])["tools"])
