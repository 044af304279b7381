# For an unmodified kube-scheduler (--config), with `extender serve` beside it on loopback.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration

leaderElection:
  leaderElect: true
  # A Lease of its own: under the default name it would compete with the cluster's scheduler.
  resourceName: kube-placement-extender
  resourceNamespace: kube-system

clientConnection:
  # At the default of 50 a second, a burst's writes to claims queue up hundreds deep, and the
  # extender holds room on every node for each until it lands.
  qps: 500
  burst: 1000

# The smallest sample, 100 nodes, which is the fastest. The extender looks at all the others, and
# nominates one that is clearly better.
percentageOfNodesToScore: 1

# Before kube-scheduler 1.33, add `podMaxBackoffSeconds: 1`, or a woken pod waits up to 10 s.
# From 1.33 it does not, and a short backoff lets refused pods starve those of lower priority.

profiles:
  # The name that HwameiStor's webhook gives to pods, and that its storage controller looks for.
  - schedulerName: hwameistor-scheduler
    plugins:
      score:
        # From 1.37 it ranks nodes by published free space, and sees none of our reservations.
        disabled: [{name: VolumeBinding}]
    pluginConfig:
      - name: DefaultPreemption
        args:
          # Preemption samples nodes too.
          minCandidateNodesPercentage: 100
  # The name that Turnbuckle's pods ask for.
  - schedulerName: constraint-policy-scheduler
    plugins:
      score:
        disabled: [{name: VolumeBinding}]
    pluginConfig:
      - name: DefaultPreemption
        args:
          minCandidateNodesPercentage: 100

extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    # Like `prioritize`, but lists only the nodes whose score is not the commonest.
    prioritizeVerb: prioritize/relative
    # Without it, pods are evicted from nodes that the preemptor's volumes rule out.
    preemptVerb: preempt
    bindVerb: bind
    # Our best node gains 100 points: enough to decide between equal nodes, and less than the 200
    # that a pod's preferred affinity or spreading is worth.
    weight: 1
    # Send node names, not whole nodes.
    nodeCacheCapable: true
    # While the extender is down pods must wait. Ignoring it would put them away from their data.
    ignorable: false
    # Above the 8 s that bind gives the API server and the 15 s (callTimeout) that it gives an
    # underlay controller, so that a failed bind reports its cause.
    httpTimeout: 30s
