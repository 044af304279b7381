{{- /* An upgrade with --reuse-values from a release without these values has none of them. */}}
{{- $values := .Values.localDataPriority | default dict }}
{{- if and (include "extender.enabled" .) (ne (toString $values.enabled) "false") }}
{{- $name := $values.name | default (print (include "extender.clusterName" .) "-local-data") }}
{{- $value := $values.value | default 100000 | int64 }}
{{- $installed := lookup "scheduling.k8s.io/v1" "PriorityClass" "" $name }}
{{- if and $installed (ne (int64 $installed.value) $value) }}
{{- fail (printf "PriorityClass %s has the value %d, which Kubernetes cannot change. Run `kubectl delete priorityclass %s` just before this, or set another localDataPriority.name" $name (int64 $installed.value) $name) }}
{{- end -}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "extender.labels" . | nindent 4 }}
  annotations:
    {{- /* A workload that names a missing class can create no pod, so it outlasts the release. */}}
    helm.sh/resource-policy: keep
value: {{ $value }}
description: For pods that can run only on the nodes that have their volumes.
{{- end }}
