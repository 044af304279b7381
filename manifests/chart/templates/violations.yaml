{{- $wanted := .Values.violations | default dict }}
{{- if and (include "extender.enabled" .) $wanted.enabled }}
{{- /* A CronJob's name has at most 52 characters. */}}
{{- $name := print (include "extender.name" . | trunc 41 | trimSuffix "-") "-violations" }}
{{- $role := print (include "extender.clusterName" .) "-violations" }}
{{- $labels := include "extender.labels" . }}
{{- /* Its own account: the extender's can neither evict nor delete. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
rules:
  {{- /* One look at what the extender watches. */}}
  {{- range (.Files.Get "files/rules.yaml" | fromYaml).rules }}
  {{- if and (has "list" .verbs) (not .resourceNames) }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [list]}
  {{- end }}
  {{- end }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  {{- /* The pods' controllers, and Turnbuckle's descheduler. */}}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list]}
  {{- /* The start of a violation, and the underlay path that a mitigation gives. */}}
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: kube-system
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-placement-extender-evictions]
    verbs: [get, create, patch]
  {{- /* One command at a time stops pods. */}}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kube-placement-extender-moves]
    verbs: [get, create, patch]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- if eq $kind "Role" }}
  namespace: kube-system
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ $wanted.schedule | default "*/5 * * * *" | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 1800
      template:
        metadata:
          {{- /* Not the extender's labels, which its Service and its budget select. */}}
          {{- $own := dict "app.kubernetes.io/name" "kube-placement-extender-violations" "app.kubernetes.io/instance" .Release.Name }}
          labels: {{- list $own .Values.podLabels | include "extender.withTheUsers" | nindent 12 }}
          {{- /* Its own copy, so that it never takes the settings of a Deployment that only looks like ours. */}}
          {{- $settings := dict "files.scheduling.extender/settings.yaml" (get (include "extender.files" . | fromYaml) "settings.yaml") }}
          annotations: {{- list $settings .Values.podAnnotations | include "extender.withTheUsers" | nindent 12 }}
        spec:
          restartPolicy: Never
          serviceAccountName: {{ $name }}
          enableServiceLinks: false
          {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          securityContext: {{ include "extender.podSecurityContext" . }}
          containers:
            - name: violations
              image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              args:
                - violations
                - --all-namespaces
                - --execute
                - --exit-zero
                - --config=/etc/extender/settings.yaml
              env:
                - name: EXTENDER_SCHEDULER_NAMES
                  value: {{ join "," .Values.schedulerNames | quote }}
              resources: {{ toJson .Values.resources }}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: config, mountPath: /etc/extender, readOnly: true}
          volumes:
            - name: config
              downwardAPI:
                items:
                  - path: settings.yaml
                    fieldRef: {fieldPath: "metadata.annotations['files.scheduling.extender/settings.yaml']"}
{{- end }}
