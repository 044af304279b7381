{{/* Short enough for a Service. A parent chart's alias for us may be in camel case. */}}
{{- define "extender.name" -}}
{{- $chart := .Chart.Name | lower | replace "_" "-" }}
{{- $named := contains $chart .Release.Name }}
{{- ternary .Release.Name (print .Release.Name "-" $chart) $named | trunc 63 | trimSuffix "-" }}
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

{{/*
What the pods that exist now refer to, as JSON. Helm deletes an object as soon as it leaves the
release, while those pods must go on serving if their successors never get ready. So such an object
stays in the release until an upgrade finds it unused. `helm template` finds no pods.
*/}}
{{- define "extender.oldPods" -}}
{{- $secrets := list }}
{{- $configMaps := list }}
{{- $classes := list }}
{{- if .Release.IsUpgrade }}
{{- range (lookup "apps/v1" "ReplicaSet" .Release.Namespace "").items }}
{{- $owner := .metadata.ownerReferences | default (list dict) | first }}
{{- if and .spec.replicas (eq (toString $owner.name) (include "extender.name" $)) }}
{{- $classes = append $classes .spec.template.spec.priorityClassName }}
{{- range .spec.template.spec.volumes }}
{{- $secrets = append $secrets (dig "secret" "secretName" "" .) }}
{{- $configMaps = append $configMaps (dig "configMap" "name" "" .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- dict "secrets" $secrets "configMaps" $configMaps "priorityClasses" $classes | toJson }}
{{- end }}

{{/* Takes the root context and a looked-up object. Empty unless that object is this release's. */}}
{{- define "extender.owns" -}}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" (last .) }}
{{- if eq $release (first .).Release.Name }}yes{{ end }}
{{- end }}

{{/* The user's fields over ours. Defaults in values.yaml would be lost to --reuse-values. */}}
{{- define "extender.podSecurityContext" -}}
{{- $context := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $key, $value := .Values.podSecurityContext }}
{{- $_ := set $context $key $value }}
{{- if kindIs "invalid" $value }}
{{- $_ = unset $context $key }}
{{- end }}
{{- end }}
{{- toJson $context }}
{{- end }}

{{/* What all three containers have. */}}
{{- define "extender.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: config, mountPath: /etc/extender, readOnly: true}
  - {name: gate, mountPath: /run/gate}
  {{- if .Values.tls.enabled }}
  - {name: tls, mountPath: /etc/tls, readOnly: true}
  {{- end }}
{{- end }}

{{/* Empty if a parent chart has switched us off, even without a `condition`. */}}
{{- define "extender.enabled" -}}
{{- if ne (toString .Values.enabled) "false" }}yes{{ end }}
{{- end }}

{{/* Takes our labels or annotations and the user's, which may be numbers or booleans. Ours win. */}}
{{- define "extender.withTheUsers" -}}
{{- $all := dict }}
{{- range $key, $value := last . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $all $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- end }}
{{- mergeOverwrite $all (first .) | toYaml }}
{{- end }}
