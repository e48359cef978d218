"""The scaling rule, and the two things that it drives: local processes and Kubernetes Deployments."""
