# The scheduler for IronCore machines. It needs nothing from the base, and can run beside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-placement-extender-ironcore
resources:
  - rbac.yaml
  - deployment.yaml
labels:
  - pairs:
      app.kubernetes.io/name: kube-placement-extender-ironcore
images:
  # Build the Dockerfile, push it where your nodes can pull it, and give that as newName.
  - name: kube-placement-extender
    newName: kube-placement-extender
    newTag: 0.2.0
