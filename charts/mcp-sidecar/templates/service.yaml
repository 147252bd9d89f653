apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-sidecar.metadata" (list . "server") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "mcp-sidecar.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: http}
