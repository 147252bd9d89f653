# Take over: the entry stays in higress-config, which says `enable: false` (see higress-config.yaml).
# This layer comes later, so the service serves that entry while Higress no longer does.
mcpServer:
  enable: true
