"""Reading a running service's /metrics."""

from tests.harness.service import fetch


def total(service, name, **labels):
    """The sum of a metric's samples that have these labels. Our own metrics may be named without their prefix."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(fetch(f"{service.admin}/metrics")[1])
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name in (name, f"mcp_sidecar_{name}") and labels.items() <= sample.labels.items()
    )
