{{- if include "extender.enabled" . }}
{{- $name := include "extender.clusterName" . }}
{{- $lease := print $name "-lease" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "extender.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "extender.labels" . | nindent 4 }}
{{ .Files.Get "files/rules.yaml" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $lease }}
  namespace: {{ .Values.lease.namespace | quote }}
  labels: {{- include "extender.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ .Values.lease.name | quote }}]
    verbs: [get, list, watch, update]

{{- /* kube-scheduler gets the built-in roles, which an upgrade of Kubernetes keeps up to date. */}}
{{- range list
  (dict "suffix" "" "role" $name)
  (dict "suffix" "-scheduler" "role" "system:kube-scheduler")
  (dict "suffix" "-volume-scheduler" "role" "system:volume-scheduler")
  (dict "suffix" "-authentication" "role" "extension-apiserver-authentication-reader" "in" "kube-system")
  (dict "suffix" "-lease" "role" $lease "in" .Values.lease.namespace)
}}
{{- $kind := empty .in | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ print $name .suffix }}
  {{- with .in }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "extender.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .role }}
subjects:
  - kind: ServiceAccount
    name: {{ include "extender.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
