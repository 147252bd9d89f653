{{- with .Values.files }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-sidecar.metadata" (list $ "server" "files") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
