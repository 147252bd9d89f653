# Written from the chart by `make manifests`. To change it, use an overlay like those in examples/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- configmap.yaml
- deployment.yaml
- ingress.yaml
- role.yaml
- rolebinding.yaml
- service.yaml
- serviceaccount.yaml
