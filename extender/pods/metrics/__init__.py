"""The metrics that describe the cluster: its pools, its waiting pods and its moves."""
