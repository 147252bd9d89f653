{{- if .Values.redis.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-sidecar.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  selector:
    {{- include "mcp-sidecar.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: tcp-redis, port: 6379, targetPort: redis}
{{- end }}
