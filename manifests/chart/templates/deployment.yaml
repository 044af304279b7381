{{- $name := include "extender.name" . }}
{{- $files := include (print .Template.BasePath "/configmap.yaml") . }}

{{- if and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- /* Here, so that the checksum below can cover it. An upgrade keeps the one that exists. */}}
{{- $keys := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $keys }}
{{- $ca := genCA "kube-placement-extender CA" 3650 }}
{{- $pair := genSignedCert "kube-placement-extender" (list "127.0.0.1") nil 3650 $ca }}
{{- $keys = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- $files = print $files (toYaml $keys) }}
apiVersion: v1
kind: Secret
metadata: {{- include "extender.metadata" . | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $keys | nindent 2 }}
{{- end }}

{{- define "extender.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
volumeMounts:
  - {name: config, mountPath: /etc/extender, readOnly: true}
  {{- if .Values.tls.enabled }}
  - {name: tls, mountPath: /etc/tls, readOnly: true}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "extender.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "extender.selector" . | nindent 8 }}
      annotations:
        checksum/files: {{ sha256sum $files | quote }}
    spec:
      {{- /* It could not start if it had to place itself. */}}
      schedulerName: default-scheduler
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kube-placement-extender}
      containers:
        - name: extender
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config=/etc/extender/settings.yaml]
          env:
            - name: EXTENDER_SCHEDULER_NAMES
              value: {{ join "," .Values.schedulerNames | quote }}
            - name: EXTENDER_LEASE
              value: {{ .Values.lease.namespace }}/{{ .Values.lease.name }}
          ports:
            - {name: metrics, containerPort: 8889}
          startupProbe:
            httpGet: {path: /healthz, port: 8889}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 8889}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          {{- include "extender.container" . | nindent 10 }}
        - name: kube-scheduler
          image: {{ print .Values.scheduler.image.repository ":" (include "extender.schedulerTag" .) | quote }}
          command: [kube-scheduler, --config=/etc/extender/scheduler-config.yaml]
          {{- /* Both probe the extender, or its scheduler would keep the Lease when it dies. */}}
          startupProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          readinessProbe:
            httpGet:
              path: {{ if include "extender.oldScheduler" . }}/healthz{{ else }}/readyz{{ end }}
              port: 10259
              scheme: HTTPS
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "extender.container" . | nindent 10 }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret: {secretName: {{ .Values.tls.secretName | default $name | quote }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "extender.selector" . | nindent 6 }}
{{- if hasPrefix "system-" (.Values.priorityClassName | default "") }}
---
{{- /* GKE admits a system priority class only where a quota names it. */}}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
