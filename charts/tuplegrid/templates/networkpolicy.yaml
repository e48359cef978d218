{{- if .Values.networkPolicy.enabled }}
{{- $namespaces := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" (include "tuplegrid.namespaces" . | fromJsonArray) }}
{{- $trusted := list (dict "namespaceSelector" (dict "matchExpressions" (list $namespaces))) }}
{{- $peers := list (dict "podSelector" (dict "matchLabels" (include "tuplegrid.selector" (list . "nats") | fromYaml))) }}
{{- $ingress := dict "operator" list }}
{{- $_ := set $ingress "service" (list (dict "ports" (list (dict "port" 8080)) "from" (concat $trusted .Values.networkPolicy.serviceFrom))) }}
{{- $_ := set $ingress "nats" (list (dict "ports" (list (dict "port" 4222)) "from" $trusted) (dict "ports" (list (dict "port" 6222)) "from" $peers)) }}
{{- range $component, $rules := $ingress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tuplegrid.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tuplegrid.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{ toJson $rules }}
{{- end }}
{{- end }}
