"""Keeps the place of a pod that its volumes tie to a node, while it restarts or waits."""
