apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-placement-extender
  namespace: kube-placement-extender
spec:
  replicas: 2
  minReadySeconds: 10
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-placement-extender
      app.kubernetes.io/instance: main
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kube-placement-extender
        app.kubernetes.io/instance: main
      annotations:
        scheduling.extender/manifests-version: 0.2.0
    spec:
      # It could not start if it had to place itself.
      schedulerName: default-scheduler
      serviceAccountName: kube-placement-extender
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kube-placement-extender
      initContainers:
        # Makes the pipe, and leaves the image's version in the pod's status for `extender doctor`.
        - name: prepare
          image: kube-placement-extender
          command:
            - sh
            - -ec
            - test -p /run/gate/config || mkfifo /run/gate/config; extender --version >/dev/termination-log
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/extender, readOnly: true}
            - {name: gate, mountPath: /run/gate}
      containers:
        - name: extender
          image: kube-placement-extender
          args:
            - serve
            - --config=/etc/extender/settings.yaml
            - --scheduler-config-file=/etc/extender/scheduler-config.yaml
            - --scheduler-config-pipe=/run/gate/config
          lifecycle:
            # A kube-scheduler that waits at the pipe does not act on SIGTERM until it is opened.
            preStop:
              exec: {command: [sh, -c, ": <>/run/gate/config"]}
          # These two repeat scheduler-config.yaml, and the overlays replace them by position.
          env:
            - name: EXTENDER_SCHEDULER_NAMES
              value: hwameistor-scheduler,constraint-policy-scheduler
            - name: EXTENDER_LEASE
              value: kube-system/kube-placement-extender
          ports:
            - name: metrics
              containerPort: 8889
          startupProbe:
            httpGet: {path: /healthz, port: 8889}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 8889}
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/extender, readOnly: true}
            - {name: gate, mountPath: /run/gate}
        - name: kube-scheduler
          image: registry.k8s.io/kube-scheduler
          # The extender writes the configuration to this pipe only while it is ready, so until then
          # kube-scheduler cannot take the Lease.
          command: [kube-scheduler, --config=/run/gate/config]
          # Passes as soon as it has read the pipe. It may wait there for a day.
          startupProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 86400
          # Asks the extender. A kube-scheduler that it cannot serve is stopped, and frees the Lease.
          livenessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
            terminationGracePeriodSeconds: 5
          # Its /healthz is well even while it is too new for the API server, and places nothing.
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/extender, readOnly: true}
            - {name: gate, mountPath: /run/gate}
      volumes:
        - name: config
          configMap:
            name: kube-placement-extender
        - name: gate
          emptyDir: {medium: Memory, sizeLimit: 4Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kube-placement-extender
  namespace: kube-placement-extender
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-placement-extender
      app.kubernetes.io/instance: main
---
# GKE admits a system priority class only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: kube-placement-extender
  namespace: kube-placement-extender
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}
