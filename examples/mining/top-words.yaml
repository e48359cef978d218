apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata:
  name: top-words
spec:
  image: localhost/tuplegrid-mining:dev
  paused: true  # it only runs inside others
  params: {title: words, shortest: 1, top: 10}
  stages:
    - {name: count, handler: "mining:count", batch: 64}
    - {name: rank, handler: "mining:rank", gather: {}}
