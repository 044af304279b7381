"""A kube-scheduler extender for HwameiStor volumes. Every module here is internal."""
