{{/* What every pod of the release shares: how it is confined, and where it may run. */}}
{{- define "mcp-sidecar.podSettings" -}}
{{- $settings := dict "securityContext" .Values.podSecurityContext -}}
{{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" -}}
  {{- if $value }}{{ $_ := set $settings $key $value }}{{ end -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end }}
