# As a subchart, `enabled: false` installs nothing. It has no default, which would override a
# parent's `tags`.

image:
  # Where you pushed what `make image` built.
  repository: kube-placement-extender
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
replicas: 2
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}

# The extender's settings, such as `headroom: 10%`: see docs/reference.md.
settings: {}

# What pods give as their schedulerName. Routing gives them the first.
schedulerNames: [hwameistor-scheduler, constraint-policy-scheduler]

# Of all installations with one Lease, only one acts. A second, for other names, needs its own.
lease:
  namespace: kube-system
  name: kube-placement-extender

scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # The cluster's own version if empty.
    tag: ""
  # 1 is the smallest sample and the fastest. The extender looks beyond it. 0 is kube-scheduler's own.
  percentageOfNodesToScore: 1
  # More flags for kube-scheduler, such as --v=4 or --feature-gates=NAME=true.
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 4Gi}

priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# Fields that replace the defaults: runAsNonRoot, runAsUser and runAsGroup 65532, and the runtime's
# seccompProfile. null removes a field, as OpenShift needs for runAsUser and runAsGroup.
podSecurityContext: {}

# Sends pods to us if they, or their namespace, have the label scheduling.extender/route=true.
routing:
  enabled: false

# Mutual TLS between kube-scheduler and the extender, which otherwise trust the pod's loopback.
tls:
  enabled: false
  # A Secret with ca.crt, tls.crt and tls.key, valid for 127.0.0.1 as both a server and a client.
  # If empty, the chart makes one that lasts ten years.
  secretName: ""

# Both need the Prometheus Operator. The labels are those by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with the Grafana dashboard. The labels are those by which Grafana's sidecar finds it.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# A PriorityClass for pods with local data. The default scheduler's pods are not ours to refuse, so
# only a higher priority gets such a pod its node back from them.
localDataPriority:
  enabled: true
  # If empty, it is made of the release's name and namespace, and -local-data. Uninstalling leaves it.
  name: ""
  value: 100000

# A CronJob that runs `extender violations --all-namespaces --execute`, with its own account.
violations:
  enabled: false
  schedule: "*/5 * * * *"
