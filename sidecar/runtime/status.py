"""The state of each entry, as `/status` gives it."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from sidecar.config.entries import Entry
from sidecar.runtime.supervisor import Post
from sidecar.servers import Health
from sidecar.telemetry.redaction import redact

STATES = ("starting", "serving", "degraded", "failed", "skipped")


def state_of(post: Post) -> tuple[str, str, Health]:
    """The state, its reason, and what the running server says of itself."""
    if post.entry.skipped:
        return "skipped", post.entry.skipped, Health()
    if closed := post.access.closed:
        return "failed", closed, Health()
    if post.instance is None or not post.instance.started:
        return ("failed" if post.problem else "starting"), post.problem, Health()
    health = post.instance.health()
    reason = " ".join(filter(None, (health.reason, post.problem)))
    return health.state, reason, health


def describe_entry(entry: Entry, state: str, reason: str, health: Health) -> dict[str, Any]:
    sources = [asdict(source) | {"last_success": _timestamp(source.last_success)} for source in health.sources]
    head = {"name": entry.name, "type": entry.type, "path": entry.path, "state": state, "reason": reason}
    return {**health.details, **head, "tools": health.tools, "sources": sources}


def redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
