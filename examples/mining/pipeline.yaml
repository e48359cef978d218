# Every text goes to three branches, two of which are the same nested Pipeline. One report gathers them.
#
#   tuplegrid run pipeline.yaml --input texts.jsonl      # lines such as {"text": "..."}
#   kubectl apply -f .
apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata:
  name: mining
spec:
  image: localhost/tuplegrid-mining:dev
  stages:
    - name: read
      chain: ["mining:tidy", "mining:tokenize"]
      write: {broadcast: true}
    - name: classify
      handler: "mining:classify"
      take: {from: [read]}
    - name: words
      pipeline: {name: top-words}
      take: {from: [read]}
    - name: long-words
      pipeline: {name: top-words}
      params: {title: long words, shortest: 12}
      take: {from: [read]}
    - name: report
      handler: "mining:report"
      take: {from: [classify, words, long-words]}
      gather: {}
