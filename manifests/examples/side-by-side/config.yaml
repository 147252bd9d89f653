# Side by side: Higress keeps its own MCP servers, and this entry lives only here (see higress-config.yaml).
#   kubectl -n higress-system create secret generic embedding --from-literal=apiKey=...
mcpServer:
  enable: true
  servers:
  - name: tool-search
    type: tool-search
    path: /mcp-servers/tool-search
    config:
      vector:
        type: milvus
        host: milvus.milvus.svc
        port: 19530
      embedding:
        apiKey: ${secret.embedding.apiKey}
