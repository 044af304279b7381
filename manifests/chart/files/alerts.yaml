# A Prometheus rule file. For the Prometheus Operator, it is the spec of a PrometheusRule.
groups:
  - name: kube-placement-extender
    rules:
      - alert: ExtenderHasNoLeader
        # The `and` leaves out the IronCore scheduler, which has the same metric.
        expr: (max(extender_leading and extender_waiting_pods) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No scheduler with a ready extender holds the Lease, so its pods are not placed.
      - alert: ExtenderCacheIsStale
        expr: extender_cache_age_seconds > 45
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The extender is not hearing from the API server about {{ $labels.kind }}.
      - alert: ExtenderFilterIsSlow
        expr: >-
          histogram_quantile(0.5,
            sum by (le) (rate(extender_verb_seconds_bucket{verb="filter"}[10m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods are filtered one at a time, and most take over 100 ms.
      - alert: ExtenderProviderIsFailing
        expr: rate(extender_provider_calls_total{result="failure"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to a rule provider or the underlay controller keep failing.
      - alert: ClaimsArePinned
        expr: max(extender_pinned_claims) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pending claims are stuck on nodes that cannot take them. Run `extender doctor`.
      - alert: ClaimsAreStalled
        expr: max(extender_stalled_claims) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No room is kept for claims that cannot fit or make no progress. Run `extender doctor`.
      - alert: ExtenderFailsOnObjects
        # A kind's series begins at 1, which increase() does not count.
        expr: >-
          increase(extender_object_failures_total[10m]) > 0
          or (extender_object_failures_total unless extender_object_failures_total offset 10m)
        labels: {severity: info}
        annotations:
          summary: The extender could not read or judge a {{ $labels.kind }}. Its Event has the cause.
      - alert: ExtenderRequeueMapIsFull
        expr: increase(extender_waiting_pods_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Some waiting pods will not be woken. Raise maxWaitingPods.
      - alert: IronCoreSchedulerHasNoLeader
        expr: max(extender_leading and extender_waiting_machines) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No instance of `extender ironcore serve` is active, so machines get no pool.
      - alert: ProxmoxCannotBeRead
        expr: extender_cluster_readable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No new VM can be placed on cluster {{ $labels.cluster }}. The log has the cause.
