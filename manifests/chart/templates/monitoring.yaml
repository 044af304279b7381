{{- if include "extender.enabled" . }}
{{- range $value, $kind := dict "serviceMonitor" "ServiceMonitor" "prometheusRule" "PrometheusRule" }}
{{- $wanted := get $.Values $value }}
{{- if $wanted.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: {{ $kind }}
metadata:
  name: {{ include "extender.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ merge (include "extender.labels" $ | fromYaml) ($wanted.labels | default dict) | toJson }}
spec:
  {{- if eq $kind "PrometheusRule" }}
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
  {{- else }}
  selector:
    matchLabels: {{- include "extender.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
  {{- end }}
{{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "extender.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A pod that is not ready has the metrics that say why. */}}
  publishNotReadyAddresses: true
  selector: {{- include "extender.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8889, targetPort: metrics}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "extender.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "extender.labels" . | fromYaml) (.Values.dashboard.labels | default dict) | toJson }}
data:
  kube-placement-extender.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
