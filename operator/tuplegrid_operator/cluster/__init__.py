"""The Kubernetes operator: one Deployment for each stage, sized by the scaling rule."""
