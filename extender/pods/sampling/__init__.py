"""On a large cluster kube-scheduler offers a sample of the nodes. We nominate those it misses."""
