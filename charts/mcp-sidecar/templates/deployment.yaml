{{- $name := include "mcp-sidecar.fullname" . }}
{{- $configArgs := include "mcp-sidecar.configArgs" . | fromJsonArray -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mcp-sidecar.metadata" (list . "server") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  strategy:
    {{- if .Values.persistence.enabled }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "mcp-sidecar.selector" (list . "server") | nindent 6 }}
  {{- /* Nothing below may depend on mcpServer or files: changing those must not restart the pods. */}}
  template:
    metadata:
      labels:
        {{- include "mcp-sidecar.selector" (list . "server") | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "mcp-sidecar.serviceAccountName" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.seconds 10 }}
      {{- include "mcp-sidecar.podSettings" . | nindent 6 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $own := dict "labelSelector" (dict "matchLabels" (include "mcp-sidecar.selector" (list $ "server") | fromYaml)) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ toJson (hasKey . "labelSelector" | ternary . (merge (dict) . $own)) }}
        {{- end }}
      {{- end }}
      containers:
        - name: mcp-sidecar
          image: {{ include "mcp-sidecar.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- toYaml $configArgs | nindent 12 }}
            - --host=0.0.0.0
            - --port=8080
            - --admin-port=9090
            - --drain-delay={{ int .Values.drain.delaySeconds }}
            - --drain-seconds={{ int .Values.drain.seconds }}
            - --log-level={{ .Values.logging.level }}
            - --log-format={{ .Values.logging.format }}
            {{- if .Values.logging.queries }}
            - --log-queries
            {{- end }}
            {{- with .Values.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          workingDir: /data
          env:
            - name: MCP_SIDECAR_RELEASE
              value: {{ printf "%s/%s" .Release.Namespace .Release.Name | quote }}
            {{- /* The schema allows no character in these that a shell would need quoted. */}}
            - name: MCP_SIDECAR_ARGS
              value: {{ join " " $configArgs | quote }}
            {{- if .Values.admin.tokenSecret.name }}
            - name: MCP_SIDECAR_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {{ toJson .Values.admin.tokenSecret }}
            {{- end }}
            {{- with .Values.tracing.endpoint }}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: files, mountPath: /etc/mcp-sidecar, readOnly: true}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
          {{- else }}
          emptyDir: {sizeLimit: {{ quote .Values.persistence.size }}}
          {{- end }}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        - name: files
          configMap: {name: "{{ $name }}-files", optional: true}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
