{{- /* Generated once: an upgrade reads back what the install made. */}}
{{- $namespace := .Release.Namespace }}
{{- $client := dig "data" dict (lookup "v1" "Secret" $namespace (print .Release.Name "-client")) }}
{{- $nats := dig "data" dict (lookup "v1" "Secret" $namespace (print .Release.Name "-nats")) }}
{{- $token := get $client "token" | b64dec | default (randAlphaNum 40) }}
{{- $password := get $nats "password" | b64dec | default (randAlphaNum 40) }}
{{- $routePassword := get $nats "route-password" | b64dec | default (randAlphaNum 40) }}
{{- $url := printf "nats://tuplegrid:%s@%s-nats.%s.svc:4222" $password .Release.Name $namespace }}
{{- with .Values.nats.external.urlSecret }}
{{- $url = dig "data" "url" "" (lookup "v1" "Secret" $namespace .) | b64dec }}
{{- $_ := required (printf "nats.external.urlSecret: the namespace %s has no Secret %s with the key url" $namespace .) $url }}
{{- else }}
apiVersion: v1
kind: Secret
metadata: {{- include "tuplegrid.metadata" (list $ "nats") | nindent 2 }}
  # Workers outlast an uninstall, as the volumes do, and know only this password.
  annotations: {helm.sh/resource-policy: keep}
data:
  password: {{ b64enc $password }}
  route-password: {{ b64enc $routePassword }}
  nats.conf: {{ include "tuplegrid.natsConfig" (list $ $password $routePassword) | b64enc }}
{{- end }}
{{- range include "tuplegrid.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-client
  namespace: {{ . }}
  labels: {{- include "tuplegrid.labels" (list $ "client") | nindent 4 }}
data:
  url: {{ b64enc $url }}
  token: {{ b64enc $token }}
{{- end }}
