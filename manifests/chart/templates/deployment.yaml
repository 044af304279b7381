{{- if include "extender.enabled" . }}
{{- $name := include "extender.name" . }}
{{- $files := include "extender.files" . | fromYaml }}
{{- $image := print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) }}
{{- $old := include "extender.oldPods" . | fromJson }}

{{- /* In the pod template and not a ConfigMap, so that an upgrade cannot touch the old pods' files. */}}
{{- $annotations := dict "scheduling.extender/manifests-version" .Chart.AppVersion }}
{{- range $file, $content := $files }}
{{- $_ := set $annotations (print "files.scheduling.extender/" $file) $content }}
{{- end }}

{{- range .Values.scheduler.extraArgs }}
{{- if regexMatch "^--(config|write-config-to|secure-port|leader-elect|leader-elect-resource-name|leader-elect-resource-namespace)(=|$)" (replace "_" "-" .) }}
{{- fail (printf "scheduler.extraArgs has %s, which the chart decides: failover depends on it" .) }}
{{- end }}
{{- end }}

{{- $ownSecret := and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- $keys := dict }}
{{- if or $ownSecret (has $name $old.secrets) }}
{{- /* An upgrade keeps the one that exists. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if or $ownSecret (include "extender.owns" (list . $existing)) }}
{{- $keys = $existing.data }}
{{- end }}
{{- end }}
{{- if and $ownSecret (not $keys) }}
{{- $ca := genCA "kube-placement-extender CA" 3650 }}
{{- $pair := genSignedCert "kube-placement-extender" (list "127.0.0.1") nil 3650 $ca }}
{{- $keys = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- if $keys }}
apiVersion: v1
kind: Secret
metadata: {{- include "extender.metadata" . | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $keys | nindent 2 }}
{{- end }}

{{- if has $name $old.configMaps }}
{{- /* Pods of chart 0.1.0 have their files here. */}}
{{- $existing := lookup "v1" "ConfigMap" .Release.Namespace $name }}
{{- if include "extender.owns" (list . $existing) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "extender.metadata" . | nindent 2 }}
data: {{ toJson $existing.data }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "extender.selector" . | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "extender.selector" . | fromYaml }}
      labels: {{- list $labels .Values.podLabels | include "extender.withTheUsers" | nindent 8 }}
      annotations: {{- list $annotations .Values.podAnnotations | include "extender.withTheUsers" | nindent 8 }}
    spec:
      {{- /* It could not start if it had to place itself. */}}
      schedulerName: default-scheduler
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext: {{ include "extender.podSecurityContext" . }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kube-placement-extender}
      initContainers:
        {{- /* manifests/base/deployment.yaml explains this, the pipe and the probes. */}}
        - name: prepare
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - test -p /run/gate/config || mkfifo /run/gate/config; extender --version >/dev/termination-log
          resources: {{ toJson .Values.resources }}
          {{- include "extender.container" . | nindent 10 }}
      containers:
        - name: extender
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/extender/settings.yaml
            - --scheduler-config-file=/etc/extender/scheduler-config.yaml
            - --scheduler-config-pipe=/run/gate/config
          lifecycle:
            preStop:
              exec: {command: [sh, -c, ": <>/run/gate/config"]}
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
            terminationGracePeriodSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          {{- include "extender.container" . | nindent 10 }}
        - name: kube-scheduler
          image: {{ print .Values.scheduler.image.repository ":" (include "extender.schedulerTag" .) | quote }}
          command: [kube-scheduler, --config=/run/gate/config]
          {{- with .Values.scheduler.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 86400
          livenessProbe:
            httpGet: {path: /readyz, port: 8889}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
            terminationGracePeriodSeconds: 5
          readinessProbe:
            httpGet:
              path: {{ if include "extender.oldScheduler" . }}/healthz{{ else }}/readyz{{ end }}
              port: 10259
              scheme: HTTPS
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "extender.container" . | nindent 10 }}
      volumes:
        - name: config
          downwardAPI:
            items:
              {{- range $file, $_ := $files }}
              - path: {{ $file }}
                fieldRef: {fieldPath: "metadata.annotations['files.scheduling.extender/{{ $file }}']"}
              {{- end }}
        - name: gate
          emptyDir: {medium: Memory, sizeLimit: 4Mi}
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
{{- $classes := list }}
{{- range list "system-cluster-critical" "system-node-critical" }}
{{- if has . (append $old.priorityClasses $.Values.priorityClassName) }}
{{- $classes = append $classes . }}
{{- end }}
{{- end }}
{{- if $classes }}
---
{{- /* GKE admits a system priority class only where a quota names it. */}}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
{{- end }}
