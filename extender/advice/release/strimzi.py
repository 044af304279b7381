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
_SIDE_WORKLOADS = ("zookeeper", "entityOperator", "cruiseControl", "kafkaExporter")


def side_workloads(kafka: Fields) -> list[str]:
    """The parts of a `Kafka` that have pods of their own, besides its node pools."""
    return [part for part in _SIDE_WORKLOADS if kafka.child("spec").has(part)]


async def node_pool(source: Source, kafkas: Mapping[str, tuple[Fields, Fields]]) -> Blueprint:
    """`kafkas` has the release's own by key, each as it will be and as it is."""
    spec, metadata = source.spec, source.stored.fields.child("metadata")
    cluster = metadata.child("labels").required_text(_CLUSTER)
    if not (pair := kafkas.get(source.key(cluster))):
        where = f"{quote(source.namespace, safe='')}/kafkas/{quote(cluster, safe='')}"
        version = source.stored.fields.text("apiVersion")
        live = await source.server.read(f"/apis/{version}/namespaces/{where}")
        pair = live, live
        if not live:
            source.server.cannot_judge(f"KafkaNodePool {source.name} has no Kafka {cluster}")
    roles = spec.texts("roles")
    labels = {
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
    }
    template = _template(spec, pair[0], labels)
    volumes = dict(_claims(spec.child("storage")))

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
    wished = _node_ids(metadata.child("annotations").text("strimzi.io/next-node-ids"))
    # The pods of the release's earlier pools are in the simulation by now, and hold their ids.
    free = (n for n in itertools.chain(wished, itertools.count()) if n not in of_cluster)
    count, chosen = source.count(spec, "replicas"), dict.fromkeys(ids)
    while len(chosen) <= count:
        chosen[next(free)] = None
    *members, sample = map(member, list(chosen)[: count + 1])
    before = source.stored.live.child("spec")
    changed = (
        _template(before, pair[1], labels).data != template.data
        or dict(_claims(before.child("storage"))).keys() != volumes.keys()
    )
    outdated = {pod.key for pod in own.values() if changed}
    rollout, kept = of_named_members(source, members, list(own.values()), outdated, ordered=False)
    return Blueprint(template, members, sample, rollout, kept, grows_claims=True)


def _template(pool: Fields, kafka: Fields, labels: Mapping[str, str]) -> Fields:
    """What the pool does not set comes from the Kafka. The two are not combined."""
    shared = kafka.child("spec").child("kafka")
    resources, template = (
        (pool if pool.has(k) else shared).child(k) for k in ("resources", "template")
    )
    pod = template.child("pod")
    container = {
        "name": "kafka",
        "image": shared.text("image") or f"kafka:{shared.text('version') or 'default'}",
        "resources": resources.data,
        "securityContext": template.child("kafkaContainer").child("securityContext").data,
    }
    spec = {key: pod.data.get(key) for key in _PASSED_ON} | {"containers": [container]}
    if rack := shared.child("rack").text("topologyKey"):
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


def _claims(storage: Fields) -> Iterator[tuple[str, Fields]]:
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
        yield f"data-{volume.integer('id')}" if jbod else "data", Fields({"spec": spec}, "storage")


def _node_ids(ranges: str) -> Iterator[int]:
    """Of an annotation such as `[3, 10-20]`."""
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        yield from range(int(first), int(last or first) + 1)
