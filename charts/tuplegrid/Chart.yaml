apiVersion: v2
name: tuplegrid
description: An exactly-once task grid. Installs the Pipeline operator, the space service and NATS.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
