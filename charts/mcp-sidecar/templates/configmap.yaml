apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-sidecar.metadata" (list . "server") | nindent 2 }}
data:
  higress: |
    {{- include "mcp-sidecar.layer" . | nindent 4 }}
