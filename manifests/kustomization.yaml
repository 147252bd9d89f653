# The chart with its default values, for `kubectl apply -k manifests`. examples/ has overlays with a configuration.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- base
images:
- name: higress-mcp-sidecar
  newName: registry.example.com/higress-mcp-sidecar  # No image is published: put your own here.
