# What the mcpServer section of Higress's own ConfigMap says in this set-up: /mcp-servers/tool-search is in neither
# list. Make the edit with `kubectl edit`: applying this file would wipe the ConfigMap's other sections.
mcpServer:
  enable: true
  sse_path_suffix: /sse
  redis:
    address: redis.higress-system.svc:6379  # The service uses this Redis too, unless its own layer names another.
  match_list:
  - match_rule_domain: "*"
    match_rule_path: /mcp-servers/orders
    match_rule_type: prefix
  servers:
  - name: orders
    type: database
    path: /mcp-servers/orders
    config:
      dbType: postgres
      dsn: host=postgres.shop.svc dbname=orders
