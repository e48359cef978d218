"""The files that users bring and get: Pipelines, inputs and outputs."""
