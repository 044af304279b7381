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


def _pods_of(app, key):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def following(app, key):
    return {"podAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": _pods_of(app, key)}]}}


def avoiding(app, key):
    return {"podAntiAffinity": following(app, key)["podAffinity"]}


def never_beside(app, key):
    return {"podAntiAffinity": {REQUIRED: [_pods_of(app, key)]}}


def spread_over(app, key, otherwise="ScheduleAnyway"):
    return [{**_pods_of(app, key), "maxSkew": 1, "whenUnsatisfiable": otherwise}]
