"""The pods that kube-controller-manager's workload controllers make, and in what order."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from extender.advice.release.blueprint import Blueprint, Member, Source, of_named_members
from extender.advice.release.rollouts import InWaves, NodeByNode, RollingUpdate, Rollout, Wave
from extender.kube.fields import FieldError, Fields
from extender.kube.indexes import name_of
from extender.kube.selectors import read_selector
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.pod import Pod, read_pod

_TEMPLATE_HASH, _REVISION = "pod-template-hash", "controller-revision-hash"
_NEW_REVISION = "planned"
_DAEMONS_TOLERATE = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": "NoSchedule"}
    for name in ("unschedulable", "disk-pressure", "memory-pressure", "pid-pressure")
] + [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": "NoExecute"}
    for name in ("not-ready", "unreachable")
]


async def pod(source: Source) -> Blueprint:
    stored = source.stored.fields
    template = stored.child("template") if source.kind == "PodTemplate" else stored
    if not template.child("spec"):
        raise FieldError(f"{source.kind} {source.name} has no pod spec")
    own = [each for each in source.existing_pods(source.name) if name_of(each.key) == source.name]
    if source.kind == "Pod" and own and stored.child("metadata").text("name") == source.name:
        members = [Member(source.name)]
        rollout, kept = of_named_members(source, members, own, set(), ordered=False)
        return Blueprint(template, members, members[0], rollout, kept)
    return _replicas(source, template, 1, [], [], {})


async def replica_set(source: Source) -> Blueprint:
    """Its running pods stay as they are, whatever becomes of its template."""
    own = _own_pods(source, source.kind)
    return _replicas(source, _template(source), source.count(source.spec, "replicas"), own, own, {})


async def job(source: Source) -> Blueprint:
    spec, live = source.spec, source.stored.live
    if source.kind == "CronJob":
        spec = spec.child("jobTemplate").child("spec")
    status = live.child("status")
    count = source.count(spec, "parallelism")
    if spec.has("completions"):
        count = min(count, max(spec.integer("completions") - status.integer("succeeded"), 0))
    ended = any(
        each.text("type") in ("Complete", "Failed") and each.text("status") == "True"
        for each in status.children("conditions")
    )
    if ended or source.spec.flag("suspend"):
        count = 0
    template, labels = _template(source, spec), {}
    if not spec.flag("manualSelector"):
        run = source.name if source.kind == "Job" else f"{source.name[:52]}-next"
        labels = {"job-name": run, "controller-uid": run}
        labels |= {f"batch.kubernetes.io/{key}": value for key, value in labels.items()}
        given = template.child("metadata").child("labels")
        labels = {key: value for key, value in labels.items() if not given.has(key)}
    own = _own_pods(source, "Job") if source.kind == "Job" and live else []
    return _replicas(source, template, count, own, own, labels)


async def deployment(source: Source) -> Blueprint:
    spec, template = source.spec, _template(source)
    count, own = source.count(spec, "replicas"), _own_pods(source, "ReplicaSet")
    revision = _NEW_REVISION
    if source.stored.live:
        uid = source.stored.live.child("metadata").text("uid")
        sets = await source.server.items("/apis/apps/v1", source.namespace, "replicasets")
        sets = [each for each in sets if _owner(each) == uid]
        uids = {each.child("metadata").text("uid") for each in sets}
        own = [each for each in own if each.owner in uids or not sets]
        for theirs in (each.child("spec").child("template") for each in sets):
            if _without_hash(theirs) == _without_hash(template):
                revision = theirs.child("metadata").child("labels").text(_TEMPLATE_HASH)
    current = [each for each in own if each.labels.get(_TEMPLATE_HASH) == revision]
    if spec.flag("paused"):
        source.server.cannot_judge(f"Deployment {source.name} is paused, and rolls nothing out")
        current = own
    plan = _replicas(source, template, count, own, current, {_TEMPLATE_HASH: revision})
    strategy = spec.child("strategy")
    if strategy.text("type") == "Recreate":
        source.waits_for_deletion(own)
        return plan
    surge = _scaled(strategy.child("rollingUpdate"), "maxSurge", "25%", count, up=True)
    unavailable = _scaled(strategy.child("rollingUpdate"), "maxUnavailable", "25%", count, up=False)
    current_keys = {each.key for each in current}
    leaving = [each for each in own if each.key not in plan.kept]
    old = [p for p in leaving if source.is_available(p) and p.key not in current_keys]
    old_keys = {each.key for each in old}
    rollout = RollingUpdate(
        [each for each in leaving if each.key not in old_keys],
        old,
        [key for each in plan.members if (key := source.key(each.name)) not in plan.kept],
        surge,
        unavailable if surge or unavailable else 1,
    )
    return Blueprint(template, plan.members, plan.sample, rollout, plan.kept)


async def stateful_set(source: Source) -> Blueprint:
    spec, template, live = source.spec, _template(source), source.stored.live
    first, count = spec.child("ordinals").integer("start"), source.count(spec, "replicas")
    claims = {
        each.child("metadata").required_text("name"): each
        for each in spec.children("volumeClaimTemplates")
    }
    unchanged = live.child("spec").child("template").data == template.data
    revision = (unchanged and live.child("status").text("updateRevision")) or _NEW_REVISION

    def member(ordinal: int) -> Member:
        name = f"{source.name}-{ordinal}"
        labels = {
            "statefulset.kubernetes.io/pod-name": name,
            "apps.kubernetes.io/pod-index": str(ordinal),
            _REVISION: revision,
        }
        return Member(name, labels, {key: (f"{key}-{name}", raw) for key, raw in claims.items()})

    members = [member(ordinal) for ordinal in range(first, first + count)]
    own = [
        each
        for each in _own_pods(source, "StatefulSet")
        if name_of(each.key).rpartition("-")[0] == source.name
    ]
    strategy = spec.child("updateStrategy")
    partition = max(strategy.child("rollingUpdate").integer("partition"), 0)
    updated = [] if strategy.text("type") == "OnDelete" else members[partition:]
    outdated = {each.key for each in own if each.labels.get(_REVISION) != revision}
    outdated &= {source.key(each.name) for each in updated}
    ordered = spec.text("podManagementPolicy") != "Parallel"
    rollout, kept = of_named_members(source, members, own, outdated, ordered=ordered)
    for each in own:
        if ordered and each.waiting and each.key in outdated:
            source.server.cannot_judge(
                f"StatefulSet {source.name} replaces no pod while {name_of(each.key)} is Pending; "
                "delete that pod once the release is applied"
            )
    return Blueprint(template, members, member(first), rollout, kept)


async def daemon_set(source: Source) -> Blueprint:
    given, live = _template(source), source.stored.live
    spec = given.child("spec")
    tolerations = [*(each.data for each in spec.children("tolerations")), *_DAEMONS_TOLERATE]
    template = Fields(given.data | {"spec": spec.data | {"tolerations": tolerations}})
    read = read_pod(Fields({"metadata": {"name": source.name}, "spec": template.data["spec"]})).spec
    if read.problem:
        raise FieldError(read.problem)
    infos = source.simulation.model.nodes
    wanted = infos.selected(read, NoWorkLimit()) & infos.tolerated(read, NoWorkLimit())
    nodes = sorted(infos.index.names[at] for at in np.flatnonzero(wanted))
    nodes = [node for node in nodes if spec.text("nodeName") in ("", node)]
    source.count(Fields({"nodes": len(nodes)}), "nodes")
    own, strategy = _own_pods(source, "DaemonSet"), source.spec.child("updateStrategy")
    running = {each.node: each for each in own if each.live and each.node in nodes}
    stays = strategy.text("type") == "OnDelete" or (
        live.child("spec").child("template").data == given.data
        and live.child("status").integer("updatedNumberScheduled") >= len(running)
    )
    kept = {each.key: each for each in running.values()} if stays else {}
    names = _free_names(source, len(nodes))
    members = [
        Member(name_of(running[node].key) if stays and node in running else next(names), node=node)
        for node in nodes
    ]
    on_node = {each.node: source.key(each.name) for each in members}
    surplus = [each for each in own if running.get(each.node) is not each]
    missing = [key for node, key in on_node.items() if node not in running]
    bounds = strategy.child("rollingUpdate")
    surge = _scaled(bounds, "maxSurge", 0, len(nodes), up=True)
    step = surge or max(_scaled(bounds, "maxUnavailable", 1, len(nodes), up=True), 1)
    old = [] if stays else list(running.values())
    replacements = [(each, on_node[each.node]) for each in old]
    rollout = NodeByNode(surplus, missing, replacements, step, surges=bool(surge))
    return Blueprint(template, members, Member(next(names)), rollout, kept)


def _template(source: Source, spec: Fields | None = None) -> Fields:
    template = (source.spec if spec is None else spec).child("template")
    if not template.child("spec"):
        raise FieldError(f"{source.kind} {source.name} has no pod spec")
    return template


def _replicas(
    source: Source,
    template: Fields,
    count: int,
    own: Sequence[Pod],
    current: Sequence[Pod],
    labels: Mapping[str, str],
) -> Blueprint:
    """Keeps what it can of the `current` pods, deletes the others, and then creates the rest."""
    kept = {each.key: each for each in list(filter(source.is_available, current))[:count]}
    names = _free_names(source, count)
    new = [Member(next(names), labels) for _ in range(count - len(kept))]
    leaving = [each for each in own if each.key not in kept]
    rollout: Rollout = InWaves([Wave(leaving, [source.key(each.name) for each in new])])
    members = [*(Member(name_of(key)) for key in kept), *new]
    return Blueprint(template, members, Member(next(names), labels), rollout, kept)


def _free_names(source: Source, count: int) -> Iterator[str]:
    """In place of the random names that the controller would give."""
    numbered = (f"{source.name}-{number}" for number in itertools.count())
    for name in itertools.chain([source.name] * (count <= 1), numbered):
        key = source.key(name)
        if key not in source.names_taken and not source.simulation.context.pods.get(key):
            yield name


def _own_pods(source: Source, owner_kind: str) -> list[Pod]:
    selector = source.spec.child("selector")
    if source.kind == "ReplicationController":
        selector = Fields({"matchLabels": selector.data})
    selects = read_selector(selector)
    # The API server shortens a generated name to 58 characters and a suffix.
    named = source.existing_pods(f"{source.name}-"[:58]) if selector else []
    return [p for p in named if p.owner_kind == owner_kind and selects.matches(p.labels)]


def _owner(raw: Fields) -> str:
    owners = raw.child("metadata").children("ownerReferences")
    return next((each.text("uid") for each in owners if each.flag("controller")), "")


def _without_hash(template: Fields) -> object:
    metadata = template.child("metadata")
    labels = {k: v for k, v in metadata.text_map("labels").items() if k != _TEMPLATE_HASH}
    return labels, metadata.text_map("annotations"), template.child("spec").data


def _scaled(bounds: Fields, key: str, default: int | str, count: int, *, up: bool) -> int:
    """A number of pods, or a percentage of them."""
    value = bounds.data[key] if bounds.has(key) else default
    if type(value) is int and value >= 0:
        return value
    if not (isinstance(value, str) and value.endswith("%") and value[:-1].isdecimal()):
        raise FieldError(f"{key} must be a number or a percentage, not {value!r}")
    share = int(value[:-1]) * count / 100
    return math.ceil(share) if up else math.floor(share)
