# Workers for datasets. The examples here start their own, with `local_grid`; to use these in their place, give
# an example's function `Space.connect("grid")`.
apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata:
  name: grid
spec:
  stages:
    - {name: execute, execute: {}}
