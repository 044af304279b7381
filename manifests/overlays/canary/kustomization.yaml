# A second installation that serves only the profile placement-canary, to try on a few pods.
# It shares no holds with any other scheduler, so together they can overfill a node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
nameSuffix: -canary
labels:
  - pairs:
      app.kubernetes.io/instance: canary
    includeSelectors: true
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
        value: placement-canary
      - op: replace
        path: /spec/template/spec/containers/0/env/1/value
        value: kube-system/kube-placement-extender-canary
  - target:
      kind: Role
      name: kube-placement-extender-lease
    patch: |-
      - op: replace
        path: /rules/0/resourceNames
        value: [kube-placement-extender-canary]
