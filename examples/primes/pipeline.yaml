apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata:
  name: primes
spec:
  stages:
    - {name: divide, handler: "primes:Range.execute", take: {kind: Range}}
