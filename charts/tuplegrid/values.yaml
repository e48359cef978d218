# Built from the Dockerfile in the repository's root. Also the image of stages that name none.
image:
  repository: localhost/tuplegrid
  tag: dev
  pullPolicy: IfNotPresent
# For every pod, workers included.
imagePullSecrets: []

operator:
  # Namespaces to watch besides the release's own. Each gets a copy of the NATS credentials, and so
  # can read and change every space: list only namespaces that trust each other.
  extraNamespaces: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}

# Health, metrics, upkeep, the HTTP API and the dashboard. It keeps no state.
service:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 96Mi}

workers:
  # Merged under every stage's own settings: a node selector or tolerations, for example.
  podTemplate: {}

nats:
  image:
    repository: nats
    tag: 2.15.1-alpine
    pullPolicy: IfNotPresent
  # 3 or 5 outlast the loss of a node; 1 does not. Choose before the first install.
  replicas: 3
  storage:
    size: 10Gi
    className: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  # To use your own NATS (2.15.1 or later, JetStream, sync_interval: always) in place of the one above.
  external:
    # A Secret whose key `url` is like tls://user:password@host:4222?ca=/etc/tuplegrid/nats/ca.crt
    # After a change to it, `helm upgrade` replaces every pod.
    urlSecret: ""
    # A Secret to mount at /etc/tuplegrid/nats, for the files that the URL's ca, cert, key and creds name.
    filesSecret: ""

# Only pods in the watched namespaces reach NATS and the service.
networkPolicy:
  enabled: true
  # Others that may reach the service, as NetworkPolicy peers: your Prometheus, for example.
  serviceFrom: []

monitoring:
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard:
    enabled: true
    labels: {grafana_dashboard: "1"}
  # These two need the Prometheus operator's CRDs.
  podMonitor:
    enabled: false
    labels: {}
  rules:
    enabled: false
    labels: {}
