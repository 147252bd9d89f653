{{- if .Values.redis.enabled }}
{{- $secretName := include "mcp-sidecar.redisSecretName" . }}
{{- $password := "" }}
{{- if not .Values.redis.existingSecret }}
{{- /* The Secret shares this file so that Redis restarts if, and only if, a new password was made. */}}
{{- $password = lookup "v1" "Secret" .Release.Namespace $secretName | dig "data" "password" (randAlphaNum 32 | b64enc) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mcp-sidecar.metadata" (list . "redis" "redis") | nindent 2 }}
data:
  password: {{ quote $password }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mcp-sidecar.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two at once would each hold some of the replicas, which could not hear each other. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "mcp-sidecar.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mcp-sidecar.selector" (list . "redis") | nindent 8 }}
      annotations:
        checksum/password: {{ sha256sum $password | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- include "mcp-sidecar.podSettings" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          args:
            - --save
            - ""
            - --requirepass
            - $(REDIS_PASSWORD)
            {{- /* All the streams of a replica share one subscriber, so a burst is larger than Redis expects. */}}
            - --client-output-buffer-limit
            - pubsub 128mb 64mb 60
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote $secretName }}, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
{{- end }}
