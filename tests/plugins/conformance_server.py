"""The fixture tools that the official conformance scenarios call."""

from sidecar.servers import ProtocolError, Server, ToolResult


class Fixtures(Server):
    def tools(self):
        region = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
        plain = ("test_simple_text", "test_missing_capability", "test_streaming_elicitation", "test_logging_tool")
        schemas = {name: {"type": "object"} for name in plain} | {"test_custom_headers": region}
        return [{"name": name, "description": name, "inputSchema": schema} for name, schema in schemas.items()]

    async def call(self, name, arguments, caller):
        if name == "test_missing_capability" and "sampling" not in (caller.capabilities or {}):
            raise ProtocolError(-32021, "Sampling is required.", {"requiredCapabilities": {"sampling": {}}})
        return ToolResult.text("This is a simple text response for testing.")
