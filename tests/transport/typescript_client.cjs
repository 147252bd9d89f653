// Calls the echo tool with the official TypeScript SDK, on both transports, and prints what came back.
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { SSEClientTransport } = require("@modelcontextprotocol/sdk/client/sse.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

async function converse(transport) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(transport);
  const { tools } = await client.listTools();
  const { content } = await client.callTool({ name: "echo", arguments: { text: "你好" } });
  const code = await client.callTool({ name: "absent" }).catch((error) => error.code);
  await client.close();
  return [tools[0].name, content[0].text, code];
}

const url = process.argv[2];
Promise.all([
  converse(new StreamableHTTPClientTransport(new URL(url))),
  converse(new SSEClientTransport(new URL(`${url}/sse`))),
]).then((results) => console.log(JSON.stringify(results)));
