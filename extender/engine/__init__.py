"""Filtering, scoring, holding and retrying, with no I/O and no Kubernetes kinds."""
