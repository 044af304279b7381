"""The network paths that an underlay controller sets up for a pod.

`allocation` gets them at bind, `mitigation` for a running pod, and `releases` gives them back.
`ownership` knows whose they are, from the records that `finalizers` writes.
"""
