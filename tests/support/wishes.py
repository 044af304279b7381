"""Pieces of a pod's spec that say where it may run."""

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
TAINT = {"key": "role", "value": "db", "effect": "NoSchedule"}


def _term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def requiring(key, operator, *values):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [_term(key, operator, *values)]}}}


def preferring(*nodes):
    wish = {"weight": 100, "preference": _term(HOSTNAME, "In", *nodes)}
    return {"nodeAffinity": {PREFERRED: [wish]}}
