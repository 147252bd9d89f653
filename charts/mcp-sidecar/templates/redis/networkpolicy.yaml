{{- if and .Values.redis.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mcp-sidecar.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mcp-sidecar.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "mcp-sidecar.selector" (list . "server") | nindent 14 }}
{{- end }}
