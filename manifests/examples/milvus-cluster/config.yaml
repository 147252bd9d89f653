# A Milvus cluster that every replica shares, filled from live MCP servers, and open only to callers with a key.
#   kubectl -n higress-system create secret generic milvus --from-literal=password=...
#   kubectl -n higress-system create secret generic embedding --from-literal=apiKey=...
#   kubectl -n higress-system create secret generic agent-keys --from-literal=team-a=...
mcpServer:
  enable: true
  servers:
  - name: tool-search
    type: tool-search
    path: /mcp-servers/tool-search
    access:
      consumers:
      - name: team-a
        api_key: ${secret.agent-keys.team-a}
        deny: ["*___delete_*"]
    config:
      vector:
        type: milvus
        host: milvus.milvus.svc
        port: 19530
        tableName: agent_tools
        username: tool-search
        password: ${secret.milvus.password}
      embedding:
        baseURL: https://api.openai.com/v1
        model: text-embedding-3-small
        dimensions: 1536
        batchSize: 100
        apiKey: ${secret.embedding.apiKey}
      sources:
      - name: github
        url: http://github-mcp.tools.svc/mcp
