{{- if and (include "extender.enabled" .) .Values.routing.enabled }}
{{- $name := include "extender.clusterName" . }}
{{- $group := "admissionregistration.k8s.io" }}
{{- $api := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (print $group "/" . "/MutatingAdmissionPolicy") }}
{{- $api = print $group "/" . }}
{{- end }}
{{- end }}
{{- /* `helm template` knows the version that it is told, but no kinds. */}}
{{- if semverCompare ">=1.36-0" .Capabilities.KubeVersion.Version }}
{{- $api = print $group "/v1" }}
{{- end }}
{{- if not $api }}
{{- fail "routing needs MutatingAdmissionPolicy, which this cluster lacks. It is on from Kubernetes 1.36. Until then keep HwameiStor's webhook, or set schedulerName in each workload: see docs/install.md" }}
{{- end -}}

apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "extender.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    {{- /* Neither we nor the cluster's own pods may come to depend on us. */}}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [kube-placement-extender]}
        - {key: scheduling.extender/route, operator: NotIn, values: ["false"]}
  matchConditions:
    - name: has-no-other-scheduler
      expression: object.spec.schedulerName == "default-scheduler"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/spec/schedulerName", value: "{{ first .Values.schedulerNames }}"}]
{{- range $by, $selector := dict "namespace" "namespaceSelector" "pod" "objectSelector" }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-by-{{ $by }}
  labels: {{- include "extender.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  matchResources:
    {{ $selector }}:
      matchLabels: {scheduling.extender/route: "true"}
{{- end }}
{{- end }}
