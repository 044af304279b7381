{{/* The two files in /etc/extender, by name. */}}
{{- define "extender.files" -}}
{{- $config := .Files.Get "files/scheduler-config.yaml" | fromYaml }}
{{- $settings := dict "listen" "127.0.0.1:8888" "probeListen" ":8889" }}

{{- if has "default-scheduler" .Values.schedulerNames }}
{{- fail "schedulerNames has default-scheduler, whose pods the cluster's own scheduler places too: use routing.enabled" }}
{{- end }}
{{- if eq .Values.lease.name "kube-scheduler" }}
{{- fail "lease.name is kube-scheduler, which would stop the cluster's own scheduler" }}
{{- end }}

{{- $profiles := list }}
{{- range .Values.schedulerNames }}
{{- $profiles = append $profiles (set (first $config.profiles | deepCopy) "schedulerName" .) }}
{{- end }}
{{- $_ := set $config "profiles" $profiles }}
{{- $_ = set $config.leaderElection "resourceNamespace" .Values.lease.namespace }}
{{- $_ = set $config.leaderElection "resourceName" .Values.lease.name }}
{{- $_ = set $config "percentageOfNodesToScore" (int .Values.scheduler.percentageOfNodesToScore) }}
{{- if include "extender.oldScheduler" . }}
{{- $_ = set $config "podMaxBackoffSeconds" 1 }}
{{- end }}

{{- if .Values.tls.enabled }}
{{- $ca := "/etc/tls/ca.crt" }}
{{- $certificate := "/etc/tls/tls.crt" }}
{{- $key := "/etc/tls/tls.key" }}
{{- $_ = merge $settings (dict "tlsClientCaFile" $ca "tlsCertFile" $certificate "tlsKeyFile" $key) }}
{{- $entry := first $config.extenders }}
{{- $_ = set $entry "urlPrefix" (replace "http:" "https:" $entry.urlPrefix) }}
{{- $_ = set $entry "enableHTTPS" true }}
{{- $_ = set $entry "tlsConfig" (dict "caFile" $ca "certFile" $certificate "keyFile" $key) }}
{{- end -}}
scheduler-config.yaml: | {{- toYaml $config | nindent 2 }}
settings.yaml: | {{- merge $settings (.Values.settings | default dict) | toYaml | nindent 2 }}
{{- end }}
