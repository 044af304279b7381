apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-placement-extender-ironcore
spec:
  replicas: 2
  minReadySeconds: 10
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-placement-extender-ironcore
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kube-placement-extender-ironcore
    spec:
      serviceAccountName: kube-placement-extender-ironcore
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kube-placement-extender-ironcore
      containers:
        - name: scheduler
          image: kube-placement-extender
          # It serves only probes and metrics there.
          args: [ironcore, serve, "--listen=:8890"]
          ports:
            - name: metrics
              containerPort: 8890
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
