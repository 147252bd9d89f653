"""The parts of a tool's definition that ranking reads."""

from collections.abc import Iterator, Mapping
from typing import Any

from sidecar.servers.tool_search.ranking.terms import spaced

_EMBEDDED_CHARS = 2000  # A description says what a tool is for at its start.
_SCHEMA_DEPTH = 3


def description_of(definition: Mapping[str, Any]) -> str:
    description = definition.get("description") or definition.get("title")
    return description if isinstance(description, str) else ""


def embedded_text(name: str, description: str) -> str:
    """Changing this makes every source embed its tools again."""
    text = f"{spaced(name)}: {' '.join(description.split())}" if description.strip() else spaced(name)
    return text[:_EMBEDDED_CHARS] or name


def parameter_text(definition: Mapping[str, Any]) -> str:
    schema = definition.get("inputSchema") or definition.get("input_schema") or definition.get("parameters")
    return " ".join(_schema_words(schema, _SCHEMA_DEPTH))


def _schema_words(schema: Any, depth: int) -> Iterator[str]:
    if not depth or not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    for name, parameter in properties.items() if isinstance(properties, dict) else ():
        yield name
        if isinstance(parameter, dict):
            yield description_of(parameter)
            yield from _schema_words(parameter.get("items", parameter), depth - 1)
