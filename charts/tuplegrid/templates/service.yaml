{{- $service := list . "service" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tuplegrid.metadata" $service | nindent 2 }}
spec:
  replicas: {{ .Values.service.replicas }}
  selector:
    matchLabels: {{- include "tuplegrid.selector" $service | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tuplegrid.labels" $service | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080", {{ include "tuplegrid.urlVersion" . }}}
    spec:
      {{- include "tuplegrid.podSecurity" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      volumes: {{ include "tuplegrid.filesVolumes" . }}
      containers:
        - name: service
          command: [tuplegrid, server, --external, --listen, "0.0.0.0:8080"]
          {{- include "tuplegrid.client" . | nindent 10 }}
            - name: TUPLEGRID_TOKEN
              valueFrom: {secretKeyRef: {name: {{ .Release.Name }}-client, key: token}}
          ports: [{name: http, containerPort: 8080}]
          resources: {{ toJson .Values.service.resources }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata: {{- include "tuplegrid.metadata" $service | nindent 2 }}
spec:
  selector: {{- include "tuplegrid.selector" $service | nindent 4 }}
  ports: [{name: http, port: 8080}]
