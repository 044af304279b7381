# For the pod templates of workloads with local volumes. The default scheduler's pods are not ours
# to refuse, so only a higher priority gets such a pod its node back from them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kube-placement-extender-local-data
value: 100000
description: For pods that can run only on the nodes that have their volumes.
