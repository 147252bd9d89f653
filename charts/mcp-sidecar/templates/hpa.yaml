{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "mcp-sidecar.metadata" (list . "server") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "mcp-sidecar.fullname" . }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.autoscaling.targetCPUUtilizationPercentage }}}
  behavior:
    {{- /* A pod that leaves takes its SSE streams with it, and one that starts is busy loading the catalog. */}}
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleUp:
      stabilizationWindowSeconds: 60
{{- end }}
