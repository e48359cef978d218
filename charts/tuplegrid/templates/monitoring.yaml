{{- define "tuplegrid.monitoringMetadata" -}}
{{- $metadata := include "tuplegrid.metadata" (initial .) | fromYaml }}
{{- mergeOverwrite $metadata (dict "labels" (last .).labels) | toJson }}
{{- end }}

{{- with .Values.monitoring }}
{{- if .dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{ include "tuplegrid.monitoringMetadata" (list $ "dashboard" .dashboard) }}
data:
  tuplegrid.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- if .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ include "tuplegrid.monitoringMetadata" (list $ "metrics" .podMonitor) }}
spec:
  selector:
    matchLabels: {{- include "tuplegrid.selector" (list $ "service") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # The totals are the space's, so they go on as one series when the service's pod is replaced.
      relabelings:
        - {action: labeldrop, regex: pod}
        {{- if eq (int $.Values.service.replicas) 1 }}
        - {targetLabel: instance, replacement: {{ $.Release.Name }}-service}
        {{- end }}
{{- end }}
{{- if .rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "tuplegrid.monitoringMetadata" (list $ "rules" .rules) }}
spec: {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- end }}
