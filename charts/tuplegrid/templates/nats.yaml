{{- define "tuplegrid.natsConfig" -}}
{{- $root := first . }}
{{- $size := $root.Values.nats.storage.size }}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $bytes := mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[A-Z]i?$" $size)) | int64 }}
{{- $name := print $root.Release.Name "-nats" -}}
server_name: $POD_NAME
port: 4222
http_port: 8222
pid_file: /data/nats.pid
lame_duck_grace_period: 2s
lame_duck_duration: 30s
# The default is a share of what is free at start, so a restart could find the store overfull.
jetstream {store_dir: /data, sync_interval: always, max_file_store: {{ $bytes }}}
accounts {
  tuplegrid {
    users: [{user: tuplegrid, password: {{ index . 1 | quote }}}]
    # Clients can see this limit, and keep clear of it. It counts each of a space's replicas, which are at most 3.
    jetstream {max_file: {{ div (mul $bytes (min $root.Values.nats.replicas 3) 3) 4 }}}
  }
}
{{- if gt (int $root.Values.nats.replicas) 1 }}
cluster {
  name: {{ $name | quote }}
  port: 6222
  no_advertise: true
  # Give up a silent route in 8 s. After a partition, TCP's own retries can leave it stalled for as long again.
  ping_interval: 2s
  ping_max: 3
  authorization {user: route, password: {{ last . | quote }}}
  routes: [
    {{- range $n := until (int $root.Values.nats.replicas) }}
    "nats://route:{{ last $ }}@{{ $name }}-{{ $n }}.{{ $name }}-peers.{{ $root.Release.Namespace }}.svc:6222"
    {{- end }}
  ]
}
{{- end }}
{{- end }}

{{- if not .Values.nats.external.urlSecret }}
{{- /* A pod's revision label is the StatefulSet's name and 11 more, of 63. Past that, no pod is ever made. */}}
{{- if gt (len .Release.Name) 47 }}
{{- fail "the release's name must have at most 47 characters" }}
{{- end }}
{{- range dig "spec" "volumeClaimTemplates" list (lookup "apps/v1" "StatefulSet" .Release.Namespace (print .Release.Name "-nats")) }}
{{- /* Kubernetes would refuse the change, but only after NATS had been given limits above its disks. */}}
{{- $installed := dig "metadata" "annotations" "tuplegrid.dev/size" "" . }}
{{- if ne $installed $.Values.nats.storage.size }}
{{- fail (printf "nats.storage.size is %s. To raise it, resize each PersistentVolumeClaim data-%s-nats-N, run `kubectl delete statefulset %[2]s-nats --cascade=orphan`, and upgrade again" $installed $.Release.Name) }}
{{- end }}
{{- end }}
{{- $nats := list . "nats" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tuplegrid.metadata" $nats | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-nats-peers
  replicas: {{ .Values.nats.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tuplegrid.selector" $nats | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tuplegrid.selector" $nats | nindent 8 }}
      annotations:
        checksum/config: {{ include "tuplegrid.natsConfig" (list . "" "") | sha256sum }}
    spec:
      {{- include "tuplegrid.podSecurity" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      nodeSelector: {{ toJson .Values.nats.nodeSelector }}
      tolerations: {{ toJson .Values.nats.tolerations }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tuplegrid.selector" $nats | nindent 14 }}
        {{- end }}
      containers:
        - name: nats
          image: "{{ .Values.nats.image.repository }}:{{ .Values.nats.image.tag }}"
          imagePullPolicy: {{ .Values.nats.image.pullPolicy }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          {{- include "tuplegrid.containerSecurity" . | nindent 10 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 4222}
            - {name: route, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          resources: {{ toJson .Values.nats.resources }}
          lifecycle:
            # Lame-duck mode hands over leadership before the server goes.
            preStop: {exec: {command: [nats-server, --signal, ldm=/data/nats.pid]}}
          # The full check passes once its streams have caught up, so a rollout never loses the quorum.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 30
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          secret: {secretName: {{ .Release.Name }}-nats}
  volumeClaimTemplates:
    - metadata:
        name: data
        # As it was written: Kubernetes respells a quantity.
        annotations: {tuplegrid.dev/size: {{ .Values.nats.storage.size | quote }}}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.nats.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources: {requests: {storage: {{ .Values.nats.storage.size | quote }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "tuplegrid.metadata" $nats | nindent 2 }}
spec:
  selector: {{- include "tuplegrid.selector" $nats | nindent 4 }}
  ports: [{name: client, port: 4222}]
---
apiVersion: v1
kind: Service
metadata: {{- include "tuplegrid.metadata" (list . "nats-peers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tuplegrid.selector" $nats | nindent 4 }}
  ports: [{name: route, port: 6222}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tuplegrid.metadata" $nats | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tuplegrid.selector" $nats | nindent 6 }}
{{- end }}
