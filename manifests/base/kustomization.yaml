apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
  - priority.yaml
labels:
  - pairs:
      app.kubernetes.io/name: kube-placement-extender
# The name carries a hash of the files, so a change makes new pods and leaves the old ones theirs.
configMapGenerator:
  - name: kube-placement-extender
    namespace: kube-placement-extender
    files:
      - scheduler-config.yaml
      - settings.yaml
    options:
      immutable: true
images:
  # Build the Dockerfile, push it where your nodes can pull it, and give that as newName.
  - name: kube-placement-extender
    newName: kube-placement-extender
    newTag: 0.2.0
  # Keep this at your API server's minor version, or one below.
  - name: registry.k8s.io/kube-scheduler
    newTag: v1.34.3
