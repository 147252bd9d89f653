# Written by `make manifests`. In your own copy, keep the Role's Secrets in step with config.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: higress-system
resources:
- ../../base
images:
- name: higress-mcp-sidecar
  newName: registry.example.com/higress-mcp-sidecar
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
- namespace: higress-system
  name: mcp-sidecar
  behavior: replace
  files:
  - higress=config.yaml
patches:
- target:
    kind: Role
    name: mcp-sidecar
  patch: |
    - op: add
      path: /rules/-
      value:
        apiGroups:
        - ''
        resources:
        - secrets
        resourceNames:
        - agent-keys
        - embedding
        - milvus
        verbs:
        - get
        - list
        - watch
