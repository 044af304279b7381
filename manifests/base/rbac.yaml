apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-placement-extender
  namespace: kube-placement-extender
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-placement-extender
rules:
  - apiGroups: [""]
    resources: [pods, nodes, services, endpoints, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  # For drivers that publish their capacity. Not needed with ignoredDrivers: "*".
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [local.openebs.io]
    resources: [lvmnodes]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotcontents]
    verbs: [get, list, watch]
  - apiGroups: [hwameistor.io]
    resources:
      - localstoragenodes
      - localvolumes
      - localvolumereplicas
      - localvolumegroups
      - localvolumesnapshots
      - localdisknodes
      - localdiskvolumes
    verbs: [get, list, watch]
  - apiGroups: [constraint.ciena.com]
    resources: [constraintpolicies, constraintpolicyoffers]
    verbs: [get, list, watch]
  # Whether a stopped pod will have a successor, whose place is then kept.
  - apiGroups: [apps]
    resources: [statefulsets, replicasets, daemonsets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [""]
    resources: [replicationcontrollers]
    verbs: [get]
  # Wake-ups and underlay finalizers on pods; affinity, tolerations and nodes on claims.
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [patch]
  # Nominations, for a node that kube-scheduler's sample misses.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/binding, events]
    verbs: [create]
  # Underlay paths whose pod is gone, and whose controller has yet to release them.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-placement-extender-underlay]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-placement-extender
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-placement-extender
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender
    namespace: kube-placement-extender
---
# kube-scheduler gets the built-in roles, which an upgrade of Kubernetes keeps up to date.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-placement-extender-scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender
    namespace: kube-placement-extender
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-placement-extender-volume-scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender
    namespace: kube-placement-extender
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kube-placement-extender-authentication
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender
    namespace: kube-placement-extender
---
# system:kube-scheduler already allows creating a Lease.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kube-placement-extender-lease
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kube-placement-extender]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kube-placement-extender-lease
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kube-placement-extender-lease
subjects:
  - kind: ServiceAccount
    name: kube-placement-extender
    namespace: kube-placement-extender
