"""The HTTP side: kube-scheduler's verbs, probes and metrics."""
