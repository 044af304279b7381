# A Prometheus rule file. For the Prometheus Operator, it is the spec of a PrometheusRule.
# Each runbook_url is a page of the manual, as a path in the project's repository.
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
          runbook_url: docs/troubleshooting.md#no-pod-is-placed
      - alert: ExtenderCacheIsStale
        expr: extender_cache_age_seconds > 45
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The extender is not hearing from the API server about {{ $labels.kind }}.
          runbook_url: docs/troubleshooting.md#the-extender-is-not-ready
      - alert: ExtenderFilterIsSlow
        expr: >-
          histogram_quantile(0.5,
            sum by (le) (rate(extender_verb_seconds_bucket{verb="filter"}[10m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods are filtered one at a time, and most take over 100 ms.
          runbook_url: docs/troubleshooting.md#placement-is-slow
      - alert: ExtenderProviderIsFailing
        expr: rate(extender_provider_calls_total{result="failure"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to a rule provider or the underlay controller keep failing.
          runbook_url: docs/troubleshooting.md#a-provider-fails
      - alert: ClaimsArePinned
        expr: max(extender_pinned_claims) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pending claims are stuck on nodes that cannot take them. Run `extender doctor`.
          runbook_url: docs/troubleshooting.md#a-claim-is-stuck
      - alert: ClaimsAreStalled
        expr: max(extender_stalled_claims) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No room is kept for claims that cannot fit or make no progress. Run `extender doctor`.
          runbook_url: docs/troubleshooting.md#a-claim-is-stuck
      - alert: ExtenderFailsOnObjects
        # A kind's series begins at 1, which increase() does not count.
        expr: >-
          increase(extender_object_failures_total[10m]) > 0
          or (extender_object_failures_total unless extender_object_failures_total offset 10m)
        labels: {severity: info}
        annotations:
          summary: The extender could not read or judge a {{ $labels.kind }}. Its Event has the cause.
          runbook_url: docs/troubleshooting.md#an-object-cannot-be-read
      - alert: ExtenderRequeueMapIsFull
        expr: increase(extender_waiting_pods_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Some waiting pods will not be woken. Raise maxWaitingPods.
          runbook_url: docs/troubleshooting.md#placement-is-slow
      - alert: IronCoreSchedulerHasNoLeader
        expr: max(extender_leading and extender_waiting_machines) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No instance of `extender ironcore serve` is active, so machines get no pool.
          runbook_url: docs/troubleshooting.md#no-machine-is-placed
      - alert: ProxmoxCannotBeRead
        expr: extender_cluster_readable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No new VM can be placed on cluster {{ $labels.cluster }}. The log has the cause.
          runbook_url: docs/troubleshooting.md#no-machine-is-placed

  # Only the leader has these metrics. `max by` drops its name and `last_over_time` bridges the gap,
  # so that a failover neither doubles a figure nor starts an alert's `for` again.
  - name: kube-placement-extender-cluster
    rules:
      - alert: StorageClassFillsWithinAWeek
        # By the growth of what is used, since free space also falls while a node reboots. Half a
        # day of history is needed, so that a new cluster's first volumes are no trend. A class
        # with an unsized pool has no known end.
        expr: >-
          max by (pool) (max_over_time(extender_class_bytes{state="free"}[30m]))
          / (deriv(max by (pool) (extender_class_bytes{state="used"})[2d:10m]) > 0)
          < 7 * 86400
          and on (pool) last_over_time(extender_class_bytes{state="used"}[1d] offset 12h)
          unless on (pool) last_over_time(extender_class_pools{state="unsized"}[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At the rate of the last two days, the {{ $labels.pool }} pools are full within a week.
          runbook_url: docs/runbooks.md#a-class-is-filling-up
      - alert: ThinPoolIsNearlyFull
        # The same figure as in `extender doctor`.
        expr: max by (node, pool) (last_over_time(extender_thin_pool_written_ratio[2m])) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.pool }} pool of {{ $labels.node }} is at least 80% written. At 100% writes fail.
          runbook_url: docs/runbooks.md#a-thin-pool-is-nearly-full
      - alert: PodsAreStranded
        # Long enough for a reboot.
        expr: max by (node) (last_over_time(extender_stranded_pods[2m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Pods need the data on {{ $labels.node }}, which is NotReady or gone. See `extender recover`.
          runbook_url: docs/runbooks.md#a-node-has-died
      - alert: MoveIsStuck
        # A node's steps may wait their turn behind another node's, so any step of the same command
        # that starts or ends is progress.
        expr: >-
          max by (command, node) (last_over_time(extender_move_steps[2m]))
          unless on (command) changes(sum by (command, state) (
            max by (command, node, state) (extender_move_steps))[5m:1m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No step of `extender {{ $labels.command }}` from {{ $labels.node }} has started or ended for an hour.
          runbook_url: docs/runbooks.md#a-move-is-stuck
      - alert: MigrationIsStuck
        # The same time as in `extender doctor`.
        expr: max by (volume) (last_over_time(extender_migrating_volumes[2m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Volume {{ $labels.volume }} has been migrating for an hour, and its pod cannot start meanwhile.
          runbook_url: docs/runbooks.md#a-move-is-stuck
      - alert: PolicyIsViolated
        expr: max by (rule) (max_over_time(extender_policy_violations[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rule {{ $labels.rule }} no longer holds for some running pods. Run `extender violations -A`.
          runbook_url: docs/runbooks.md#a-policy-is-violated
