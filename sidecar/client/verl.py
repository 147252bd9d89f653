"""`MCPSearchTool` as a `native` tool of verl. Only verl imports this module, so verl is no dependency of ours."""

import asyncio
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

from sidecar.client.endpoint import Endpoint
from sidecar.client.errors import ClientError
from sidecar.client.tools import MCPBaseTool, MCPSearchTool

__all__ = ["SearchTool"]

_NUMBERS = {"timeout": float, "rate_limit": float, "max_connections": int}
_KEYS = {
    "type",
    "url",
    "auth_token",
    "headers",
    "transport",
    "mcp_servers_config_path",
    "tool",
    "tool_class",
    *_NUMBERS,
}


class SearchTool(BaseTool):  # type: ignore[misc]
    """It keeps nothing for each trajectory, so verl's own `create`, `calc_reward` and `release` serve."""

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        if unknown := sorted(config.keys() - _KEYS):
            raise ClientError(f"Unknown key {unknown[0]} in the tool's config. Use: {', '.join(sorted(_KEYS))}.")
        self._tool = _build(config, config.get("tool") or (tool_schema.function.name if tool_schema else None))
        if tool_schema is None:
            # verl builds its tools in plain code, at times inside a running loop.
            with ThreadPoolExecutor(1) as thread:
                definition = thread.submit(asyncio.run, self._definition()).result()
            tool_schema = OpenAIFunctionToolSchema.model_validate(_openai_schema(definition))
        super().__init__(config, tool_schema)

    @rollout_trace_op  # type: ignore[untyped-decorator]
    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[Any, float, dict[str, Any]]:
        text, metadata = await self._tool.call(parameters)
        return ToolResponse(text=text), 0.0, metadata

    async def close(self) -> None:
        """verl never calls this: connections last as long as its worker."""
        await self._tool.close()

    async def _definition(self) -> dict[str, Any]:
        async with self._tool:
            return await self._tool.definition()


def _build(config: dict[str, Any], name: str | None) -> MCPBaseTool:
    headers = {str(key): str(value) for key, value in (config.get("headers") or {}).items()}
    if config.get("auth_token"):
        headers["Authorization"] = f"Bearer {config['auth_token']}"
    endpoint = Endpoint(config["url"], headers, config.get("transport")) if config.get("url") else None
    kind: type[MCPBaseTool] = pkgutil.resolve_name(config["tool_class"]) if config.get("tool_class") else MCPSearchTool
    numbers = {key: convert(config[key]) for key, convert in _NUMBERS.items() if config.get(key) is not None}
    return kind(endpoint, name, servers_file=config.get("mcp_servers_config_path"), **numbers)


def _openai_schema(definition: dict[str, Any]) -> dict[str, Any]:
    schema = definition.get("inputSchema") or {}
    stated = {key: value if isinstance(value, dict) else {} for key, value in (schema.get("properties") or {}).items()}
    parameters = {
        "type": "object",
        "properties": {key: {**value, "type": _single_type(value)} for key, value in stated.items()},
        "required": schema.get("required") or [],
    }
    function = {
        "name": definition["name"],
        "description": definition.get("description") or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def _single_type(schema: dict[str, Any]) -> str:
    """verl needs a type on each property, and an optional one is written as a union with null."""
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    types = [option.get("type") for option in options if isinstance(option, dict)]
    names = [name for each in types for name in (each if isinstance(each, list) else [each])]
    return next((name for name in names if isinstance(name, str) and name != "null"), "string")
