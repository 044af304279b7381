"""What a workload asks for, in the same terms whichever controller or operator runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extender.advice.release.dry_run import DryRun, Stored
from extender.advice.release.rollouts import InWaves, Rollout, Wave
from extender.advice.simulation import Simulation
from extender.kube.fields import FieldError, Fields, Json
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod

MOST_PODS = 10_000
_DEAD = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


@dataclass(frozen=True, slots=True)
class Member:
    """One pod of a workload, by what sets it apart from the others."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    claims: Mapping[str, tuple[str, Fields]] = field(default_factory=dict)
    """By volume: the claim's name, and its template."""
    node: str = ""
    """A DaemonSet's pod is for one node."""


@dataclass(frozen=True, slots=True)
class Blueprint:
    template: Fields
    members: Sequence[Member]
    sample: Member
    """Shows what a replica would meet, if there are none."""
    rollout: Rollout
    kept: Mapping[str, Pod] = field(default_factory=dict)
    """The members that exist and stay as they are, by key."""
    grows_claims: bool = False
    """Whether existing claims are expanded to the size of their template."""


@dataclass(frozen=True, slots=True)
class Source:
    """A workload's object, and the cluster that it is applied to."""

    stored: Stored
    name: str
    namespace: str
    simulation: Simulation
    server: DryRun
    names_taken: set[str]
    """The keys of the pods that the release's earlier workloads make."""

    @property
    def kind(self) -> str:
        return self.stored.fields.text("kind")

    @property
    def spec(self) -> Fields:
        return self.stored.fields.child("spec")

    def key(self, name: str) -> str:
        return f"{self.namespace}/{name}"

    def count(self, spec: Fields, key: str) -> int:
        count = spec.integer(key) if spec.has(key) else 1
        if count < 0:
            raise FieldError(f"{self.kind} {self.name} asks for {count} pods")
        if count + len(self.names_taken) > MOST_PODS:
            raise FieldError(f"with {self.kind} {self.name}, there are over {MOST_PODS:,} pods")
        return count

    def existing_pods(self, prefix: str) -> list[Pod]:
        """Those in its namespace whose name begins so, and that have not finished."""
        start = self.key(prefix)
        pods = (pod for pod in self.simulation.context.pods if pod.key.startswith(start))
        real = (pod for pod in pods if not pod.finished and pod.key not in self.names_taken)
        return sorted(real, key=lambda pod: pod.key)

    def is_available(self, pod: Pod) -> bool:
        node = self.simulation.context.nodes.get(pod.node)
        return pod.live and node is not None and not _is_dead(node)

    def waits_for_deletion(self, pods: Sequence[Pod]) -> None:
        """The controller makes no new pod until these are gone, which takes their kubelet."""
        for pod in pods:
            if (node := self.simulation.context.nodes.get(pod.node)) and _is_dead(node):
                self.server.cannot_judge(
                    f"{self.kind} {self.name} waits for pod {pod.key}, which cannot be deleted "
                    f"while node {pod.node} does not respond"
                )


def _is_dead(node: Node) -> bool:
    return any(taint.key in _DEAD for taint in node.taints)


def of_named_members(
    source: Source,
    members: Sequence[Member],
    existing: Sequence[Pod],
    outdated: set[str],
    *,
    ordered: bool,
) -> tuple[Rollout, dict[str, Pod]]:
    """Missing members come first, surplus ones then go, and the outdated are replaced one by one.

    A member on a dead node counts as missing. Returns the rollout, and the pods that stay.
    """
    keys, by_key = [source.key(each.name) for each in members], {p.key: p for p in existing}
    source.waits_for_deletion(existing)
    available = {pod.key for pod in existing if source.is_available(pod)}
    missing = [key for key in keys if key not in available]
    wanted = set(keys)
    surplus = [pod for pod in existing if pod.key not in wanted]
    waves = [Wave([by_key[key]] if key in by_key else [], [key]) for key in missing]
    if ordered:
        waves.append(Wave(surplus))
    else:
        waves = [Wave([*surplus, *(pod for wave in waves for pod in wave.delete)], missing)]
    replaced = available & outdated
    waves += [Wave([by_key[key]], [key]) for key in reversed(keys) if key in replaced]
    return InWaves(waves), {k: by_key[k] for k in keys if k in available and k not in outdated}


def pod_template(metadata: Fields, labels: Mapping[str, str], spec: Json) -> Fields:
    own = {
        "labels": metadata.text_map("labels") | dict(labels),
        "annotations": metadata.text_map("annotations"),
    }
    return Fields({"metadata": own, "spec": {k: v for k, v in spec.items() if v}}, "its pods")
