# Serves only the profile hwameistor-scheduler.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: kube-placement-extender
    namespace: kube-placement-extender
    behavior: merge
    files:
      - scheduler-config.yaml
    options:
      immutable: true
patches:
  - target:
      kind: Deployment
    patch: |-
      - op: replace
        path: /spec/template/spec/containers/0/env/0/value
        value: hwameistor-scheduler
