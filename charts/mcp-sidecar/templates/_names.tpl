{{- define "mcp-sidecar.name" -}}
{{- .Values.nameOverride | default .Chart.Name -}}
{{- end }}

{{/* Short enough to take a suffix within the 63 characters of a Service's name, which cannot have a dot. */}}
{{- define "mcp-sidecar.fullname" -}}
{{- $name := include "mcp-sidecar.name" . -}}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- .Values.fullnameOverride | default $joined | replace "." "-" | trunc 55 | trimAll "-" -}}
{{- end }}

{{- define "mcp-sidecar.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (include "mcp-sidecar.fullname" .) -}}
{{- end }}

{{- define "mcp-sidecar.redisSecretName" -}}
{{- .Values.redis.existingSecret | default (printf "%s-redis" (include "mcp-sidecar.fullname" .)) -}}
{{- end }}

{{- define "mcp-sidecar.image" -}}
{{- with .Values.image -}}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end }}

{{/* These take (list $ COMPONENT). The component keeps Redis and the test pod out of the Service. */}}
{{- define "mcp-sidecar.selector" -}}
app.kubernetes.io/name: {{ include "mcp-sidecar.name" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "mcp-sidecar.labels" -}}
{{- $root := first . -}}
{{ include "mcp-sidecar.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Name, namespace and labels, with the labels last so that more can follow. Takes (list $ COMPONENT [SUFFIX]). */}}
{{- define "mcp-sidecar.metadata" -}}
{{- $root := first . -}}
name: {{ prepend (slice . 2) (include "mcp-sidecar.fullname" $root) | join "-" | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "mcp-sidecar.labels" (slice . 0 2) | nindent 2 }}
{{- end }}
