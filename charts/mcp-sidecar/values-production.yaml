# Several replicas that survive the loss of a node, reachable only through the gateway.
#   helm install ... -f values-production.yaml -f your-values.yaml

autoscaling:
  enabled: true

podDisruptionBudget:
  enabled: true

# If the configuration names a Redis already, such as one with Sentinel, turn this off.
redis:
  enabled: true

networkPolicy:
  enabled: true
  # Add agents that call the Service directly to `peers`, and Prometheus to `adminPeers`:
  # adminPeers:
  # - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

topologySpreadConstraints:
- {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
- {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

# A replica serves from one event loop, so it gains little from more than one core.
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}

# With the Prometheus Operator and Grafana:
# serviceMonitor: {enabled: true}
# prometheusRule: {enabled: true}
# grafanaDashboard: {enabled: true}
