# The same section as in Higress's higress-config. Edits apply while the service runs.
mcpServer:
  enable: true
  servers:
  - name: tool-search
    type: tool-search
    path: /mcp-servers/tool-search
    config:
      description: Finds the few tools that fit a task.
      vector:
        type: milvus
        uri: ./tools.db        # Embedded Milvus Lite. For a server, give host and port instead.
      embedding:
        provider: local        # A small English model, downloaded once. For an API: apiKey, baseURL, model.
      sources:
      - name: demo
        file: tools.json
      # - name: mine           # Any MCP server. Its tools become mine___<tool>.
      #   url: http://127.0.0.1:3001/mcp
