{{- $operator := list . "operator" }}
{{- $namespaces := include "tuplegrid.namespaces" . | fromJsonArray }}
{{- $settings := dict "namespace" .Release.Namespace "watched" $namespaces "clientSecret" (print .Release.Name "-client") }}
{{- $_ := set $settings "image" (print .Values.image.repository ":" .Values.image.tag) }}
{{- $_ := set $settings "podTemplates" (list (include "tuplegrid.workerTemplate" . | fromYaml) .Values.workers.podTemplate) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tuplegrid.metadata" $operator | nindent 2 }}
spec:
  replicas: 1
  # Two operators would each undo the other's scaling.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tuplegrid.selector" $operator | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tuplegrid.labels" $operator | nindent 8 }}
      annotations: { {{- include "tuplegrid.urlVersion" . -}} }
    spec:
      {{- include "tuplegrid.podSecurity" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-operator
      terminationGracePeriodSeconds: 10
      volumes: {{ include "tuplegrid.filesVolumes" . }}
      containers:
        - name: operator
          command: [python, -m, tuplegrid_operator.cluster]
          {{- include "tuplegrid.client" . | nindent 10 }}
            - {name: TUPLEGRID_LIVENESS, value: "http://0.0.0.0:8080/healthz"}
            - name: TUPLEGRID_OPERATOR
              value: {{ toJson $settings | replace "$" "$$" | quote }}
          resources: {{ toJson .Values.operator.resources }}
          startupProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 1
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 5
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tuplegrid.metadata" $operator | nindent 2 }}
{{- range $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $.Release.Name }}-operator
  namespace: {{ . }}
  labels: {{- include "tuplegrid.labels" $operator | nindent 4 }}
rules:
  - {apiGroups: [tuplegrid.dev], resources: [pipelines], verbs: [list, watch]}
  - {apiGroups: [tuplegrid.dev], resources: [pipelines/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Name }}-operator
  namespace: {{ . }}
  labels: {{- include "tuplegrid.labels" $operator | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-operator}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name }}-operator, namespace: {{ $.Release.Namespace }}}]
{{- end }}
