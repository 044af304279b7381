{{/* Short enough for a Service. */}}
{{- define "extender.name" -}}
{{- $named := contains .Chart.Name .Release.Name }}
{{- ternary .Release.Name (print .Release.Name "-" .Chart.Name) $named | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside our namespace, where a release of the same name may have its own. */}}
{{- define "extender.clusterName" -}}
{{- list (include "extender.name" .) .Release.Namespace | uniq | join "-" }}
{{- end }}

{{- define "extender.selector" -}}
app.kubernetes.io/name: kube-placement-extender
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "extender.labels" -}}
{{ include "extender.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "extender.metadata" -}}
name: {{ include "extender.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "extender.labels" . | nindent 2 }}
{{- end }}

{{/* A vendor's suffix, such as -gke.100, names no image. */}}
{{- define "extender.schedulerTag" -}}
{{- $cluster := semver .Capabilities.KubeVersion.Version }}
{{- $own := printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch }}
{{- $tag := .Values.scheduler.image.tag | default $own }}
{{- if gt (include "extender.minor" $tag | int) (int $cluster.Minor) }}
{{- fail (printf "kube-scheduler %s places nothing on Kubernetes %s: leave scheduler.image.tag empty" $tag $own) }}
{{- end }}
{{- $tag }}
{{- end }}

{{- define "extender.minor" -}}
{{- index (splitList "." .) 1 }}
{{- end }}

{{/* Empty from 1.33 on. */}}
{{- define "extender.oldScheduler" -}}
{{- if lt (include "extender.schedulerTag" . | include "extender.minor" | int) 33 }}yes{{ end }}
{{- end }}
