"""A stand-in for the storage controller's check of replica nodes, with the real one's faults."""

from collections.abc import Mapping, Sequence

import orjson

from extender.sandbox.api import Api, Json

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


async def acceptable_nodes(api: Api, claim: Json) -> set[str]:
    """It knows the pod only through the claim's annotations."""
    nodes = await api.items("Node")
    annotations = claim["metadata"].get("annotations", {})
    if annotations.get("hwameistor.io/skip-affinity-annotations") != "true":
        affinity = orjson.loads(annotations.get("hwameistor.io/affinity-annotations", "{}"))
        tolerations = orjson.loads(annotations.get("hwameistor.io/tolerations-annotations", "[]"))
        pods = await api.items("Pod") if affinity else []
        nodes = [n for n in nodes if _tolerated(n, tolerations) and _suits(n, affinity, pods)]
    return {node["metadata"]["name"] for node in nodes}


def _tolerated(node: Json, tolerations: Sequence[Json]) -> bool:
    for taint in node["spec"].get("taints", ()):
        same = [t for t in tolerations if all(t.get(k) == taint[k] for k in ("key", "effect"))]
        values = [t.get("value", "") for t in same if t.get("operator") == "Equal"]
        exists = any(t.get("operator") == "Exists" for t in same)
        if (
            taint["effect"] != "PreferNoSchedule"
            and not exists
            and taint.get("value", "") not in values
        ):
            return False
    return True


def _suits(node: Json, affinity: Json, pods: Sequence[Json]) -> bool:
    labels = node["metadata"].get("labels", {})
    for term in affinity.get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms", ()):
        for expression in term.get("matchExpressions", []) + term.get("matchFields", []):
            absent_is_enough = expression["operator"] == "DoesNotExist"
            if not _holds(expression, labels) or (expression["key"] in labels) == absent_is_enough:
                return False
    here = [pod for pod in pods if pod["spec"].get("nodeName") == node["metadata"]["name"]]
    return all(
        any(_selects(term["labelSelector"], pod) for pod in here) == (kind == "podAffinity")
        for kind in ("podAffinity", "podAntiAffinity")
        for term in affinity.get(kind, {}).get(_REQUIRED, ())
        if "labelSelector" in term
    )


def _selects(selector: Json, pod: Json) -> bool:
    labels = pod["metadata"].get("labels", {})
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _holds(expression, labels) for expression in selector.get("matchExpressions", ())
    )


def _holds(expression: Json, labels: Mapping[str, str]) -> bool:
    present = expression["key"] in labels
    listed = labels.get(expression["key"]) in expression.get("values", ())
    verdicts = {"In": listed, "NotIn": not listed, "Exists": present, "DoesNotExist": not present}
    return verdicts.get(expression["operator"], False)
