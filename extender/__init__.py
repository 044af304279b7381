"""A kube-scheduler extender for volumes and policies. Every module here is internal."""

# The one place that states the version. `make overlays` copies it into the manifests.
__version__ = "0.2.0"
