# No Milvus and no embedding API: each pod fills a store of its own from the sources, with the model in the image.
# With Helm, add the catalog: --set-file 'files.tools\.json=tools.json'
mcpServer:
  enable: true
  servers:
  - name: tool-search
    type: tool-search
    path: /mcp-servers/tool-search
    config:
      vector:
        type: milvus
        uri: /data/tools.db
      embedding:
        provider: local
      sources:
      - name: catalog
        file: /etc/mcp-sidecar/tools.json
