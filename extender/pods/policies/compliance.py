"""Whether the rules of one namespace's running pods still hold.

Pods with the same constraint are judged together, so the work grows with the pods and not with
their pairs. It reads the caches, and leaves the selectors that placement tracks alone.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from extender.engine.rules import Blocked
from extender.kube.indexes import name_of
from extender.kube.selectors import Selector
from extender.pods.cluster.deferred import MOST_WORK, NoWorkLimit
from extender.pods.cluster.matches import Placed
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.policies import topology
from extender.pods.policies.constraints import Constraint, Constraints
from extender.pods.policies.directory import Directory
from extender.pods.policies.peers import PeerTracker
from extender.pods.policies.records import PolicyRule, Target

Steps = Iterator[None]
"""Work that may be paused at each yield."""
Subject = tuple[Constraint, PolicyRule]

FEW_PEERS = 16
"""With more in one target, a provider is asked about one on each node."""
MOST_PEERS = 100
"""That a provider is asked about for one pod, in equal shares for the targets."""
ROOM_PER_NAMESPACE = 2_000_000
RECORD = 10
"""The room for a rule, or for a pod or peer that a provider is asked about. A target takes 1."""
TOO_MUCH = "its namespace has too many distinct rules and peers to judge"


class Peer(Struct, frozen=True, order=True):
    key: str
    node: str
    kind: str = "Pod"

    def __str__(self) -> str:
        return f"{self.kind.lower()} {name_of(self.key)} on {self.node}"


class Finding(Struct, frozen=True):
    """A rule that is violated, or that cannot be judged."""

    constraint: Constraint
    rule: PolicyRule
    violated: bool
    reason: str
    peers: tuple[Peer, ...] = ()
    """With whom it is violated. The built-in rule names only one."""
    peer_count: int = 0

    def __str__(self) -> str:
        subject = f"{self.rule} of {self.constraint.origin}"
        if not self.violated:
            return f"{subject} cannot be judged: {self.reason}"
        others = f" and {self.peer_count - 1} more" if self.peer_count > 1 else ""
        peers = f" with {self.peers[0]}{others}" if self.peers else ""
        return f"{subject} does not hold{peers}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, slots=True)
class Inquiry:
    """What a provider must be asked about the pods that share one constraint."""

    address: str
    constraint: Constraint
    rule: PolicyRule
    pods: Sequence[Pod]
    peers: dict[str, list[Peer]]
    """By the name of each target that has any."""

    @property
    def subject(self) -> Subject:
        return self.constraint, self.rule


@dataclass(slots=True)
class Report:
    pods: list[Pod] = field(default_factory=list)
    """All that run and that we placed, whether or not they have rules."""
    constraints: dict[str, Sequence[Constraint]] = field(default_factory=dict)
    """By the key of each pod that has rules."""
    problems: dict[str, str] = field(default_factory=dict)
    """By the key of each pod whose rules are not known, as when its policy is missing."""
    findings: dict[str, list[Finding]] = field(default_factory=lambda: defaultdict(list))
    """By the pod's key, without those that `inquiries` will give."""
    inquiries: list[Inquiry] = field(default_factory=list)

    def violations_of(self, pod: Pod) -> list[Finding]:
        return [each for each in self.findings.get(pod.key, ()) if each.violated]


class _OwnTime(NoWorkLimit):
    """Takes nothing from the budget for waiting, and gives up where placement would."""

    def __init__(self) -> None:
        super().__init__()
        self._left = MOST_WORK

    def spend(self, size: int, what: str) -> None:
        super(NoWorkLimit, self).spend(size, what)


@dataclass(slots=True)
class _Room:
    """Bounds the memory of one namespace's report, whose shape its tenant chooses."""

    used: int = 0

    def take(self, size: int) -> bool:
        if fits := self.used + size <= ROOM_PER_NAMESPACE:
            self.used += size
        return fits


class _Candidates:
    """Objects that selectors are matched against, indexed by the labels that those ask for."""

    def __init__(self, objects: Sequence[Placed]) -> None:
        self._objects = objects
        self._by_label: dict[str, dict[str, list[Placed]]] = {}

    def select(self, selector: Selector) -> Generator[None, None, list[Placed]]:
        exact = [each for each in selector.requirements if each.operator == "In"]
        groups = [self._objects]
        for requirement in exact:
            by_value = yield from self._index(requirement.key)
            narrower = [by_value[value] for value in requirement.values if value in by_value]
            if sum(map(len, narrower)) <= sum(map(len, groups)):
                groups = [*narrower]
        selected = []
        for group in groups:
            for each in group:
                if selector.matches(each.labels):
                    selected.append(each)
                yield
        return selected

    def _index(self, key: str) -> Generator[None, None, dict[str, list[Placed]]]:
        if key not in self._by_label:
            by_value = self._by_label[key] = {}
            for each in self._objects:
                if key in each.labels:
                    by_value.setdefault(each.labels[key], []).append(each)
                yield
        return self._by_label[key]


class Compliance:
    def __init__(
        self, context: Context, constraints: Constraints, peers: PeerTracker, directory: Directory
    ) -> None:
        self._context = context
        self._constraints = constraints
        self._peers = peers
        self.directory = directory
        self.namespaces = peers.namespaces
        self.may_apply = constraints.may_apply

    def survey(self, namespace: str, report: Report) -> Steps:
        """Fills the report, for the pods as they are at the first step."""
        running = self._peers.running_in(namespace)
        candidates = {
            "Pod": _Candidates(running),
            "Endpoint": _Candidates(self._peers.endpoints_in(namespace)),
        }
        room = _Room()
        groups = yield from self._by_constraint(namespace, running, report, room)
        for constraint, pods in groups.items():
            peers, sample = yield from _find_peers(namespace, constraint.peers, candidates)
            if constraint.peers and not peers:
                continue  # It is held near nothing.
            size = RECORD * (1 + len(pods) + sum(map(len, sample.values())))
            for rule in constraint.rules:
                provided = rule.name in self._context.options.providers
                if rule.name == topology.RULE_NAME and not provided:
                    yield from self._judge_distance(constraint, rule, pods, peers, report)
                elif not (address := self.directory.provider(rule.name, namespace)):
                    yield from _unknown(constraint, rule, "it has no provider", pods, report)
                elif room.take(size):
                    report.inquiries.append(Inquiry(address, constraint, rule, pods, sample))
                else:
                    yield from _unknown(constraint, rule, TOO_MUCH, pods, report)

    def _by_constraint(
        self, namespace: str, running: Sequence[Pod], report: Report, room: _Room
    ) -> Generator[None, None, dict[Constraint, list[Pod]]]:
        selecting: set[str] = set()
        for offer in (offers := self._constraints.offers_in(namespace)):
            selecting.update(r.key for each in offer.targets for r in each.selector.requirements)
            yield
        # Pods that differ only in labels which no offer reads have the same constraints.
        alike: dict[Hashable, list[Pod]] = defaultdict(list)
        for pod in running:
            # Another scheduler's pod is only a peer: our rules never applied to it.
            if self._context.is_ours(pod):
                report.pods.append(pod)
                if offers or pod.annotations:
                    labels = [each for each in pod.labels.items() if each[0] in selecting]
                    alike[id(pod.annotations), *labels].append(pod)  # Annotations are interned.
            yield
        groups: dict[Constraint, list[Pod]] = defaultdict(list)
        known: dict[Constraint, Constraint] = {}
        """So that equal ones are kept once."""
        for pods in alike.values():
            constraints, problem = self._constraints_of(pods[0])
            new = [each for each in constraints if each not in known]
            if not room.take(sum(RECORD * len(each.rules) + len(each.peers) for each in new)):
                problem = TOO_MUCH
            if problem:
                report.problems |= dict.fromkeys((pod.key for pod in pods), problem)
            elif constraints := [known.setdefault(each, each) for each in constraints]:
                for constraint in constraints:
                    groups[constraint] += pods
                report.constraints |= dict.fromkeys((pod.key for pod in pods), constraints)
            yield
        return groups

    def _constraints_of(self, pod: Pod) -> tuple[list[Constraint], str]:
        """Those with rules, or else why they are not known."""
        try:
            return [each for each in self._constraints.of(pod, _OwnTime()) if each.rules], ""
        except Blocked as blocked:
            problem = blocked.refusal.reason.removeprefix("node(s) refused")
            return [], problem.lstrip(": ").removeprefix("by ")

    def _judge_distance(
        self,
        constraint: Constraint,
        rule: PolicyRule,
        pods: Sequence[Pod],
        peers: Collection[Peer],
        report: Report,
    ) -> Steps:
        try:
            limit = topology.limit_of(rule)
        except ValueError as error:
            yield from _unknown(constraint, rule, str(error), pods, report)
            return
        places: dict[str, topology.Place | None] = {}

        def place_of(name: str) -> topology.Place | None:
            """None for a Node that has gone, which says nothing about a distance."""
            if name not in places:
                node = self._context.nodes.get(name)
                places[name] = topology.place_of(name, node, limit) if node else None
            return places[name]

        counts: Counter[topology.Place] = Counter()
        first: dict[topology.Place, Peer] = {}
        for peer in peers:
            if (place := place_of(peer.node)) is not None:
                counts[place] += 1
                first[place] = min(first.get(place, peer), peer)
            yield
        total = counts.total()
        two_places = heapq.nsmallest(2, ((peer, place) for place, peer in first.items()))
        findings: dict[topology.Place, Finding] = {}
        for pod in pods:
            if (own := place_of(pod.node)) is not None and (far := total - counts[own]):
                if own not in findings:
                    peer = next(peer for peer, place in two_places if place != own)
                    why = "they are on different nodes"
                    if limit != "node":
                        why = f"their nodes do not share a {limit}"
                    findings[own] = Finding(constraint, rule, True, why, (peer,), far)
                report.findings[pod.key].append(findings[own])
            yield


def _unknown(
    constraint: Constraint, rule: PolicyRule, why: str, pods: Sequence[Pod], report: Report
) -> Steps:
    finding = Finding(constraint, rule, False, why)
    for pod in pods:
        report.findings[pod.key].append(finding)
        yield


def _find_peers(
    namespace: str, targets: Sequence[Target], candidates: Mapping[str, _Candidates]
) -> Generator[None, None, tuple[set[Peer], dict[str, list[Peer]]]]:
    """All of them, and by the target's name those that providers are asked about."""
    everyone: set[Peer] = set()
    sample = {}
    for target in targets:
        selected = yield from candidates[target.kind].select(target.selector)
        chosen: dict[str, Peer] = {}
        for each in selected:
            key = each.key if isinstance(each, Pod) else f"{namespace}/{each.node}"
            everyone.add(peer := Peer(key, each.node, target.kind))
            slot = key if len(selected) <= FEW_PEERS else each.node
            chosen[slot] = min(chosen.get(slot, peer), peer)
            yield
        if chosen:
            share = max(MOST_PEERS // len(targets), 1)
            sample[target.name] = heapq.nsmallest(share, chosen.values())
    return everyone, sample
