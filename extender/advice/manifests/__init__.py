"""The files that `kubectl apply -f` takes, and the pods that they would make."""
