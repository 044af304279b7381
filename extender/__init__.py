"""A kube-scheduler extender for volumes and policies. Every module here is internal."""
