"""Write constraints.txt from the installed versions of what the project requires, extras included."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from tomllib import loads

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ("dev", "otel", "turso")
HEADER = "# The versions that the tests pass with. Written by `make constraints`.\n"


def declared(extras: Iterable[str]) -> list[str]:
    project = loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]


def required(extras: Iterable[str] = ()) -> dict[str, metadata.Distribution]:
    """Every installed distribution that the project needs, directly or not."""
    pending, seen, found = [(line, "") for line in declared(extras)], set(), {}
    while pending:
        line, extra = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        name = canonicalize_name(requirement.name)
        try:
            found[name] = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue  # An extra that has no wheel for this platform.
        for wanted in {"", *requirement.extras}:
            if (name, wanted) not in seen:
                seen.add((name, wanted))
                pending += [(line, wanted) for line in found[name].requires or []]
    return found


if __name__ == "__main__":
    pins = [f"{name}=={found.version}\n" for name, found in sorted(required(EXTRAS).items())]
    (ROOT / "constraints.txt").write_text(HEADER + "".join(pins))
