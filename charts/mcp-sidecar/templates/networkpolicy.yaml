{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mcp-sidecar.metadata" (list . "server") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mcp-sidecar.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.higress.namespace }}}
          podSelector:
            matchLabels: {{ toJson .Values.higress.gatewayLabels }}
        - podSelector:
            matchLabels:
              {{- include "mcp-sidecar.selector" (list . "test") | nindent 14 }}
        {{- with .Values.networkPolicy.peers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.adminPeers }}
    - ports: [{port: 9090}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
