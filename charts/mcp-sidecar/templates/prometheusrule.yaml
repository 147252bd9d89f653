{{- if .Values.prometheusRule.enabled }}
{{- $target := printf `namespace="%s", job="%s-metrics"` .Release.Namespace (include "mcp-sidecar.fullname" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mcp-sidecar.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="mcp-sidecar"` $target | fromYaml | toYaml | nindent 2 }}
{{- end }}
