{{- /* Here and not in crds/, so that upgrades reach it. It belongs to the first release that installs it. */}}
{{- $name := "pipelines.tuplegrid.dev" }}
{{- $owner := dig "metadata" "annotations" dict (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name) }}
{{- $release := get $owner "meta.helm.sh/release-name" | default .Release.Name }}
{{- $namespace := get $owner "meta.helm.sh/release-namespace" | default .Release.Namespace }}
{{- if and (eq $release .Release.Name) (eq $namespace .Release.Namespace) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels: {{- include "tuplegrid.labels" (list . "crd") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- .Files.Get "files/crd.yaml" | nindent 2 }}
{{- end }}
