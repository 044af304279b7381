"""Filtering, scoring, reserving and retrying, with no I/O and no Kubernetes kinds."""
