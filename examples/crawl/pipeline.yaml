apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata:
  name: crawl
spec:
  image: localhost/tuplegrid-crawl:dev  # Kubernetes only
  watermarks: {high: 500, low: 250}
  stages:
    - name: download
      handler: crawl:download
      params: {userAgent: tuplegrid-crawl}
      concurrency: 32
      timeout: 30s
      scale: {max: 2}
    - name: index
      handler: crawl:index
      scale: {max: 4}
    - name: write
      handler: crawl:write
      scale: {max: 2}
