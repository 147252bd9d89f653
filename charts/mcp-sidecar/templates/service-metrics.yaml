{{- /* Apart from the main Service and headless, so that no route or load balancer leads to the admin port. */ -}}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-sidecar.metadata" (list . "metrics" "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "mcp-sidecar.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
{{- end }}
