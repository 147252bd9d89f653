{{- if .Values.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mcp-sidecar.serviceAccountName" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "mcp-sidecar.labels" (list . "server") | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
