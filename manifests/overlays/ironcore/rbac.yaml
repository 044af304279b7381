apiVersion: v1
kind: Namespace
metadata:
  name: kube-placement-extender-ironcore
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-placement-extender-ironcore
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-placement-extender-ironcore
rules:
  - apiGroups: [compute.ironcore.dev]
    resources: [machines]
    verbs: [get, list, watch, patch]
  - apiGroups: [compute.ironcore.dev]
    resources: [machinepools]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-placement-extender-ironcore
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-placement-extender-ironcore
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender-ironcore
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kube-placement-extender-ironcore
rules:
  # RBAC cannot limit create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kube-placement-extender-ironcore]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kube-placement-extender-ironcore
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kube-placement-extender-ironcore
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender-ironcore
