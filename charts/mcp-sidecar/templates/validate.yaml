{{- /* Values that are each well formed, but wrong together. values.schema.json checks the rest. */ -}}
{{- if eq (include "mcp-sidecar.fullname" .) "higress-config" }}
  {{- fail "fullnameOverride: the chart's ConfigMap would be named higress-config, which is Higress's own. Choose another name." }}
{{- end }}
{{- if and .Values.persistence.enabled (gt (include "mcp-sidecar.mostReplicas" . | int) 1) }}
  {{- fail "persistence.enabled: only one process can open an embedded store. Set replicaCount=1 and autoscaling.enabled=false, or turn persistence off so that each pod fills its own, or use a Milvus server." }}
{{- end }}
{{- if and .Values.persistence.existingClaim (not .Values.persistence.enabled) }}
  {{- fail "persistence.existingClaim: it is used only with persistence.enabled=true." }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas: it is above autoscaling.maxReplicas." }}
{{- end }}
{{- if and .Values.autoscaling.enabled (not (dig "requests" "cpu" "" (.Values.resources | default dict))) }}
  {{- fail "resources.requests.cpu: autoscaling measures use against it. Set it." }}
{{- end }}
{{- if and .Values.redis.enabled .Values.mcpServer.redis }}
  {{- fail "redis.enabled: mcpServer.redis names another Redis. Keep one of the two." }}
{{- end }}
{{- if and .Values.ingress.enabled .Values.httpRoute.enabled }}
  {{- fail "httpRoute.enabled: set ingress.enabled=false too, or the paths would have a second route, without the first one's plugins." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs: name the Gateway, as in [{name: my-gateway, namespace: higress-system}]." }}
{{- end }}
{{- range $name, $_ := .Values.ingress.annotations }}
  {{- if eq $name "higress.io/timeout" }}
    {{- fail "ingress.annotations: higress.io/timeout would cut SSE streams. Remove it, and bound searches with mcpServer.limits.searchSeconds." }}
  {{- else if hasPrefix "higress.io/mcp-server" $name }}
    {{- fail (printf "ingress.annotations: %s makes Higress handle this route as an MCP server of its own. Remove it." $name) }}
  {{- end }}
{{- end }}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
  {{- fail "serviceAccount.name: name the existing account, since serviceAccount.create is false." }}
{{- end }}
{{- if and .Values.prometheusRule.enabled (not .Values.serviceMonitor.enabled) }}
  {{- fail "prometheusRule.enabled: the rules read what the ServiceMonitor scrapes. Set serviceMonitor.enabled=true, or load files/alerts.yaml into your own Prometheus." }}
{{- end }}
{{- if and .Values.serviceMonitor.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.adminPeers) }}
  {{- fail "networkPolicy.adminPeers: list Prometheus there, or the policy blocks the ServiceMonitor's scrapes." }}
{{- end }}
{{- range $name, $_ := include "mcp-sidecar.selector" (list . "server") | fromYaml }}
  {{- if hasKey ($.Values.podLabels | default dict) $name }}
    {{- fail (printf "podLabels: the chart selects its pods by %s. Remove it." $name) }}
  {{- end }}
{{- end }}
{{- if contains ":" (base .Values.image.repository) }}
  {{- fail "image.repository: it ends in a tag. Move that to image.tag." }}
{{- end }}
{{- $mounted := contains "/etc/mcp-sidecar" (toJson .Values.extraVolumeMounts) }}
{{- range regexFindAll "\"/etc/mcp-sidecar/[^\"/$]+\"" (toJson .Values.mcpServer) -1 }}
  {{- $file := base (trimAll "\"" .) }}
  {{- if not (or $mounted (hasKey ($.Values.files | default dict) $file)) }}
    {{- fail (printf "files: mcpServer names %s, which is not there. Add --set-file 'files.%s=PATH'." . (replace "." "\\." $file)) }}
  {{- end }}
{{- end }}
