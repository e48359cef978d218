{{/* The templates that name a component take (list $ "component"). */}}

{{- define "tuplegrid.selector" -}}
app.kubernetes.io/name: tuplegrid
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tuplegrid.labels" -}}
{{ include "tuplegrid.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "tuplegrid.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels: {{- include "tuplegrid.labels" . | nindent 2 }}
{{- end }}

{{- define "tuplegrid.namespaces" -}}
{{ prepend .Values.operator.extraNamespaces .Release.Namespace | uniq | toJson }}
{{- end }}

{{- define "tuplegrid.podSecurity" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "tuplegrid.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tuplegrid.filesVolumes" -}}
{{- with .Values.nats.external.filesSecret }}[{name: nats-files, secret: {secretName: {{ . | quote }}}}]{{ else }}[]{{ end }}
{{- end }}

{{- define "tuplegrid.filesMounts" -}}
{{- if .Values.nats.external.filesSecret }}[{name: nats-files, mountPath: /etc/tuplegrid/nats, readOnly: true}]{{ else }}[]{{ end }}
{{- end }}

{{/* A container of our image that can reach NATS. It ends in `env`, so that a caller can add to it. */}}
{{- define "tuplegrid.client" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "tuplegrid.containerSecurity" . }}
volumeMounts: {{ include "tuplegrid.filesMounts" . }}
env:
  - name: TUPLEGRID_URL
    valueFrom: {secretKeyRef: {name: {{ .Release.Name }}-client, key: url}}
{{- end }}

{{/* Pods read the URL only when they start, so they are replaced when its Secret has changed. */}}
{{- define "tuplegrid.urlVersion" -}}
{{- $secret := dict }}
{{- with .Values.nats.external.urlSecret }}{{ $secret = lookup "v1" "Secret" $.Release.Namespace . }}{{ end -}}
tuplegrid.dev/url-version: {{ dig "metadata" "resourceVersion" "bundled" $secret | quote }}
{{- end }}

{{- define "tuplegrid.workerTemplate" -}}
metadata:
  annotations: { {{- include "tuplegrid.urlVersion" . -}} }
spec:
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  volumes: {{ include "tuplegrid.filesVolumes" . }}
  containers: [{name: worker, volumeMounts: {{ include "tuplegrid.filesMounts" . }}}]
{{- end }}
