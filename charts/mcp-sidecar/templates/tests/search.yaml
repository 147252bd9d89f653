{{- $path := .Values.test.path | default (first .Values.routes.paths) -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "mcp-sidecar.metadata" (list . "test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    {{- /* The pod stays, so that `helm test --logs` can show what was found. */}}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 240
  serviceAccountName: {{ include "mcp-sidecar.serviceAccountName" . | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- include "mcp-sidecar.podSettings" . | nindent 2 }}
  containers:
    - name: search
      image: {{ include "mcp-sidecar.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - search
        - --url=http://{{ include "mcp-sidecar.fullname" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}{{ $path }}
        {{- with .Values.routes.hosts }}
        - {{ printf "--header=Host: %s" (first . | replace "*" "test") | quote }}
        {{- end }}
        {{- if .Values.test.apiKeySecret.name }}
        - "--header=Authorization: Bearer $(API_KEY)"
        {{- end }}
        - --
        - {{ quote .Values.test.query }}
      {{- if .Values.test.apiKeySecret.name }}
      env:
        - name: API_KEY
          valueFrom:
            secretKeyRef: {{ toJson .Values.test.apiKeySecret }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
