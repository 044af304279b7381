"""The nodes of a Strimzi `KafkaNodePool`, as the operator's documentation describes them."""

import itertools
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from extender.advice.release.blueprint import (
    Blueprint,
    Member,
    Source,
    of_named_members,
    pod_template,
)
from extender.kube.fields import FieldError, Fields, Json
from extender.kube.indexes import name_of
from extender.pods.cluster.affinity import REQUIRED

_CLUSTER, _POOL = "strimzi.io/cluster", "strimzi.io/pool-name"
_PASSED_ON = (
    *("affinity", "tolerations", "topologySpreadConstraints"),
    *("priorityClassName", "schedulerName", "securityContext"),
)
_NOT_INHERITED = re.compile(r"(app\.kubernetes|strimzi|kustomize\.toolkit\.fluxcd)\.io/")
_SIDE_WORKLOADS = ("zookeeper", "entityOperator", "cruiseControl", "kafkaExporter")


def side_workloads(kafka: Fields) -> list[str]:
    """The parts of a `Kafka` that have pods of their own, besides its node pools."""
    return [part for part in _SIDE_WORKLOADS if kafka.child("spec").has(part)]


def kafka_of(pool: Fields) -> str:
    return pool.child("metadata").child("labels").required_text(_CLUSTER)


async def node_pool(source: Source, kafkas: Mapping[str, tuple[Fields, Fields]]) -> Blueprint:
    """`kafkas` has the release's own by key, each as it will be and as it is."""
    spec, metadata = source.spec, source.stored.fields.child("metadata")
    cluster = kafka_of(source.stored.fields)
    if not (pair := kafkas.get(source.key(cluster))):
        where = f"{quote(source.namespace, safe='')}/kafkas/{quote(cluster, safe='')}"
        version = source.stored.fields.text("apiVersion")
        live = await source.server.read(f"/apis/{version}/namespaces/{where}")
        pair = live, live
        if not live:
            source.server.cannot_judge(f"KafkaNodePool {source.name} has no Kafka {cluster}")
    roles = spec.texts("roles")
    # The pool's own labels reach its pods, but for those that the operator has a use for.
    labels = {k: v for k, v in metadata.text_map("labels").items() if not _NOT_INHERITED.match(k)}
    labels |= {
        _CLUSTER: cluster,
        _POOL: source.name,
        "strimzi.io/kind": "Kafka",
        "strimzi.io/name": f"{cluster}-kafka",
        "strimzi.io/component-type": "kafka",
        "strimzi.io/controller-name": f"{cluster}-{source.name}",
        "strimzi.io/broker-role": str("broker" in roles).lower(),
        "strimzi.io/controller-role": str("controller" in roles).lower(),
        "app.kubernetes.io/name": "kafka",
        "app.kubernetes.io/instance": cluster,
        "app.kubernetes.io/part-of": f"strimzi-{cluster}",
        "app.kubernetes.io/managed-by": "strimzi-cluster-operator",
    }
    template = _template(spec, pair[0], labels)
    volumes = dict(_claims(spec, pair[0]))
    templated = _part("pod", spec, pair[0]).children("templatedVolumes")
    if any(each.has("persistentVolumeClaim") for each in templated):
        source.server.cannot_judge(f"the claims in the templatedVolumes of pool {source.name}")

    def member(node_id: int) -> Member:
        pod = f"{cluster}-{source.name}-{node_id}"
        claims = {volume: (f"{volume}-{pod}", raw) for volume, raw in volumes.items()}
        return Member(pod, {"strimzi.io/pod-name": pod}, claims)

    pods = source.simulation.context.pods
    of_cluster = {
        int(number): pod
        for pod in pods
        if pod.namespace == source.namespace
        and pod.labels.get("strimzi.io/name") == f"{cluster}-kafka"
        and (number := name_of(pod.key).rpartition("-")[2]).isdecimal()
    }
    own = {n: pod for n, pod in of_cluster.items() if pod.labels.get(_POOL) == source.name}
    reported = source.stored.live.child("status").data.get("nodeIds") or ()
    ids = sorted({*own, *(each for each in reported if type(each) is int)})
    ranges = _ranges(metadata.child("annotations").text("strimzi.io/next-node-ids"))
    wished = (n for a, b in ranges for n in (range(a, b + 1) if a <= b else range(a, b - 1, -1)))
    # The pods of the release's earlier pools are in the simulation by now, and hold their ids.
    free = (n for n in itertools.chain(wished, itertools.count()) if n not in of_cluster)
    count, chosen = source.count(spec, "replicas"), dict.fromkeys(ids)
    for first, last in _ranges(metadata.child("annotations").text("strimzi.io/remove-node-ids")):
        for node_id in sorted(ids, reverse=first > last):
            if len(chosen) > count and min(first, last) <= node_id <= max(first, last):
                chosen.pop(node_id, None)
    while len(chosen) <= count:
        chosen[next(free)] = None
    *members, sample = map(member, list(chosen)[: count + 1])
    before = source.stored.live.child("spec")
    changed = (
        _template(before, pair[1], labels).data != template.data
        or dict(_claims(before, pair[1])).keys() != volumes.keys()
    )
    outdated = {pod.key for pod in own.values() if changed}
    rollout, kept = of_named_members(source, members, list(own.values()), outdated, ordered=False)
    return Blueprint(template, members, sample, rollout, kept, grows_claims=True)


def _part(name: str, pool: Fields, kafka: Fields) -> Fields:
    """Each part of `template` comes whole from the pool, or else from the Kafka."""
    own, shared = pool.child("template"), kafka.child("spec").child("kafka").child("template")
    return (own if own.has(name) else shared).child(name)


def _template(pool: Fields, kafka: Fields, labels: Mapping[str, str]) -> Fields:
    shared, pod = kafka.child("spec").child("kafka"), _part("pod", pool, kafka)
    resources = (pool if pool.has("resources") else shared).child("resources")
    container = {
        "name": "kafka",
        "image": shared.text("image") or f"kafka:{shared.text('version') or 'default'}",
        "resources": resources.data,
        "securityContext": _part("kafkaContainer", pool, kafka).child("securityContext").data,
    }
    spec = {key: pod.data.get(key) for key in _PASSED_ON} | {"containers": [container]}
    spec["volumes"] = [v.data for v in pod.children("volumes") if v.has("persistentVolumeClaim")]
    if "broker" in pool.texts("roles") and (rack := shared.child("rack").text("topologyKey")):
        spec["affinity"] = _on_nodes_with(rack, pod.child("affinity"))
    return pod_template(pod.child("metadata"), labels, spec)


def _on_nodes_with(label: str, affinity: Fields) -> Json:
    nodes, exists = affinity.child("nodeAffinity"), {"key": label, "operator": "Exists"}
    terms = [
        term.data
        | {"matchExpressions": [*(e.data for e in term.children("matchExpressions")), exists]}
        for term in nodes.child(REQUIRED).children("nodeSelectorTerms") or [Fields({})]
    ]
    return affinity.data | {"nodeAffinity": nodes.data | {REQUIRED: {"nodeSelectorTerms": terms}}}


def _claims(pool: Fields, kafka: Fields) -> Iterator[tuple[str, Fields]]:
    storage = pool.child("storage")
    metadata = _part("persistentVolumeClaim", pool, kafka).child("metadata").data
    jbod = storage.text("type") == "jbod"
    for volume in storage.children("volumes") if jbod else [storage]:
        if volume.text("type") != "persistent-claim":
            continue
        if not volume.has("size"):
            raise FieldError("a persistent-claim volume has no size")
        spec: Json = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": volume.data["size"]}},
        }
        if volume.has("class"):
            spec["storageClassName"] = volume.text("class")
        if selector := volume.text_map("selector"):
            spec["selector"] = {"matchLabels": selector}
        claim = Fields({"metadata": metadata, "spec": spec}, "storage")
        yield f"data-{volume.integer('id')}" if jbod else "data", claim


def _ranges(node_ids: str) -> Iterator[tuple[int, int]]:
    """The ends of each, in an annotation such as `[3, 10-20]`. A range may count down."""
    for first, last in re.findall(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", node_ids):
        yield int(first), int(last or first)
