# For kube-scheduler 1.32 and older, where waking a pod does not cut its backoff short.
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
  # kube-scheduler has no /readyz before 1.31.
  - target:
      kind: Deployment
    patch: |-
      - op: replace
        path: /spec/template/spec/containers/1/readinessProbe/httpGet/path
        value: /healthz
images:
  # Keep this at your API server's minor version, or one below.
  - name: registry.k8s.io/kube-scheduler
    newTag: v1.32.3
