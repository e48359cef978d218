apiVersion: v1
kind: Pod
metadata:
  {{- include "tuplegrid.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "tuplegrid.podSecurity" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  volumes: {{ include "tuplegrid.filesVolumes" . }}
  containers:
    - name: test
      command:
        - python
        - -c
        - |
          import subprocess, urllib.request
          from tuplegrid import Space, Template

          urllib.request.urlopen("http://{{ .Release.Name }}-service:8080/readyz", timeout=30)
          with Space.connect("helm-test") as space:
              space.write({"it": "works"}, kind="Probe")
              assert space.take(Template.of("Probe"), timeout=30) == {"it": "works"}
          subprocess.run(["tuplegrid", "delete-space", "helm-test", "--yes"], check=True)
      {{- include "tuplegrid.client" . | nindent 6 }}
