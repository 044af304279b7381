"""kube-scheduler's own common filters, so that advice never gives a false all-clear."""
