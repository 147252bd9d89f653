# What the mcpServer section of Higress's own ConfigMap says in this set-up. Make the edit with `kubectl edit`:
# applying this file would wipe the ConfigMap's other sections.
mcpServer:
  enable: false  # The one edit. It also stops Higress's built-in MCP servers, and SSE for its REST-backed ones.
  sse_path_suffix: /sse
  match_list:
  - match_rule_domain: "*"
    match_rule_path: /mcp-servers/tool-search
    match_rule_type: prefix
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
        apiKey: your-api-key
