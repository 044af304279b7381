"""The model of the cluster: what is on each node, and how kube-scheduler would judge a pod."""
