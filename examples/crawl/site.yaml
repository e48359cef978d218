# Something to crawl inside a cluster: the standard library of the image's own Python.
apiVersion: v1
kind: Pod
metadata:
  name: crawl-site
  labels: {app: crawl-site}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: site
      image: localhost/tuplegrid-crawl:dev
      command: [python, -c, "from serve import *; Site(STANDARD_LIBRARY, '0.0.0.0:8000').serve_forever()"]
      readinessProbe: {tcpSocket: {port: 8000}, periodSeconds: 1}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata: {name: crawl-site}
spec:
  selector: {app: crawl-site}
  ports: [{port: 8000}]
