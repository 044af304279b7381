"""Decides what is done about each running pod that violates its rules, and does it."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import structs

from extender.kube.client import USER_AGENT, ApiError
from extender.kube.events import MESSAGE_LENGTH
from extender.kube.fields import Fields
from extender.kube.indexes import name_of
from extender.kube.resources import EVENTS
from extender.moves.api import Api, uid_of
from extender.moves.eviction_log import Eviction, EvictionLog, workload_of
from extender.moves.evictions import Evictions
from extender.moves.planner import Planner
from extender.moves.replacements import Destination, Replacements
from extender.moves.restraint import Restraint
from extender.moves.survey import is_ready
from extender.pods.cluster.pod import Pod
from extender.pods.policies import conditions, topology
from extender.pods.policies.compliance import Finding, Peer, Report
from extender.pods.policies.conditions import History
from extender.pods.policies.constraints import Constraint
from extender.pods.policies.underlay.mitigation import MitigationError, mitigate
from extender.pods.volumes.move_records import Step, StepPod

Action = Literal["evict", "mitigate", "none"]


@dataclass(frozen=True, slots=True)
class Cure:
    action: Action
    why_not: str = ""
    offer: Constraint | None = None
    """Which calls for the action."""


@dataclass(frozen=True, slots=True)
class Done:
    pod: str
    action: Action
    details: str


@dataclass(slots=True)
class Run:
    """What one run of the command knows, over all its looks at the cluster."""

    delete_emptydir_data: bool
    evictions_left: int
    standing_back: str = ""
    """Why nothing may be done."""
    done: list[Done] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)
    """By UID: why an attempt came to nothing. There is no second one in the same run."""
    failed: bool = False
    """The API server has refused a write."""
    mitigations: dict[tuple[str, frozenset[str]], str] = field(default_factory=dict)
    """By offer and pair of pods: why the underlay did nothing, or else ""."""
    unmitigated: set[tuple[str, str]] = field(default_factory=set)
    """The UIDs and offers for which it was asked in vain."""


@dataclass(slots=True)
class Cures:
    """For one look at the cluster."""

    run: Run
    api: Api
    planner: Planner
    report: Report
    replacements: Replacements
    restraint: Restraint
    log: EvictionLog
    now: float
    _written: dict[str, Fields] = field(default_factory=dict)
    """The pods whose conditions we have changed, by key."""
    _bad_nodes: dict[tuple[str, Constraint], set[str]] = field(
        default_factory=lambda: defaultdict(set)
    )

    def __post_init__(self) -> None:
        for pod in self.report.pods:
            for finding in self.report.violations_of(pod):
                self._bad_nodes[pod.namespace, finding.constraint].add(pod.node)

    def violating(self) -> list[Pod]:
        """Namespaces take turns. In each, the move that clears the most and costs least leads."""

        def order(pod: Pod) -> tuple[int, bool, int, str]:
            peers = sum(each.peer_count for each in self.report.violations_of(pod))
            return -peers, bool(pod.claims), pod.priority, pod.key

        queues: dict[str, list[Pod]] = defaultdict(list)
        for pod in sorted(filter(self.report.violations_of, self.report.pods), key=order):
            queues[pod.namespace].append(pod)
        return [pod for turn in itertools.zip_longest(*queues.values()) for pod in turn if pod]

    async def history(self, pod: Pod, offer: Constraint) -> History:
        manifest = self._written.get(pod.key) or await self.planner.survey.manifest(pod)
        same = uid_of(manifest) == pod.uid
        return conditions.history_of(manifest, offer.origin) if same else History()

    async def destination(self, pod: Pod, *, take_room: bool = False) -> Destination:
        violated = {each.constraint for each in self.report.violations_of(pod)}
        bad = {node for each in violated for node in self._bad_nodes[pod.namespace, each]}
        return await self.replacements.destination(pod, bad, take_room=take_room)

    async def cure_for(self, pod: Pod, destination: Destination | None = None) -> Cure:
        """Changes nothing. Without a destination, an eviction is still subject to one."""
        offers = dict.fromkeys(each.constraint for each in self.report.violations_of(pod))
        # The offer that allows the most says why nothing is done.
        ranked = sorted(
            offers, key=lambda o: (not o.enforcement.cures, o.enforcement.violation_policy)
        )
        cures = [await self._called_for(pod, offer) for offer in ranked]
        cure = next((each for each in cures if each.action != "none"), cures[0])
        if cure.action == "none":
            return cure
        why = self.run.standing_back or self.run.refusals.get(pod.uid, "")
        if not why and cure.action == "evict":
            why = await self._why_not_evicted(pod, destination)
        return Cure("none", why) if why else cure

    async def carry_out(self) -> list[Eviction]:
        """Returns the evictions, of which no two concern the same workload or offer."""
        await self._update_conditions()
        evictions = []
        for action in ("mitigate", "evict"):
            for pod in self.violating():
                try:
                    while (cure := await self.cure_for(pod)).action == action == "mitigate":
                        assert cure.offer
                        await self._mitigate(pod, cure.offer)
                    if cure.action == action == "evict" and (entry := await self._evict(pod)):
                        evictions.append(entry)
                except ApiError as error:  # One tenant's webhook must not stop the others' cures.
                    self._fail(pod, error)
        return evictions

    def _fail(self, pod: Pod, error: ApiError) -> None:
        self.run.refusals[pod.uid] = f"the API server refused: {error}"
        self.run.failed = True

    async def _update_conditions(self) -> None:
        """The running extender does the same, but may be down or behind."""
        for pod in self.report.pods:
            changes = conditions.changes_for(pod, self.report.findings.get(pod.key, ()), self.now)
            if changes and pod.key not in self.report.problems:
                try:
                    self._written[pod.key] = await conditions.write(self.api.client, pod, changes)
                except ApiError as error:
                    if not conditions.has_gone(error):
                        self._fail(pod, error)

    async def _called_for(self, pod: Pod, offer: Constraint) -> Cure:
        """What one violated offer, or the pod's annotations, would have done now."""
        terms = offer.enforcement
        if not offer.is_offer:
            return Cure("none", "only an offer can ask for a cure")
        if not terms.cures:
            return Cure("none", f"{offer.origin} has violationPolicy {terms.violation_policy}")
        if terms.grace is None:
            return Cure("none", f"{offer.origin} has no valid grace, such as 30s or 5m")
        history = await self.history(pod, offer)
        if (left := (history.since or self.now) + terms.grace - self.now) > 0 and terms.grace:
            return Cure("none", f"its grace ends in {math.ceil(left)} s")
        why_not = self._why_not_mitigated(pod, offer)
        if history.mitigated:
            if (left := history.mitigated + max(terms.grace, terms.period) - self.now) > 0:
                return Cure("none", f"the underlay's mitigation has {math.ceil(left)} s to work")
            why_not = "the underlay's mitigation did not help"
        if not why_not:
            return Cure("mitigate", offer=offer)
        if terms.violation_policy == "Mediate":
            return Cure("none", f"{why_not}, and Mediate never evicts")
        return Cure("evict", offer=offer)

    def _violations(self, pod: Pod, offer: Constraint) -> list[Finding]:
        return [each for each in self.report.violations_of(pod) if each.constraint == offer]

    def _peers(self, pod: Pod, offer: Constraint) -> list[Peer]:
        return sorted({peer for each in self._violations(pod, offer) for peer in each.peers})

    def _why_not_mitigated(self, pod: Pod, offer: Constraint) -> str:
        directory = self.planner.simulation.service.policies.cost_sources.directory
        built_in = topology.RULE_NAME not in self.planner.context.options.providers
        if built_in and any(
            f.rule.name == topology.RULE_NAME for f in self._violations(pod, offer)
        ):
            return f"no underlay path changes a {topology.RULE_NAME}"
        if not directory.underlay(pod.namespace):
            return "there is no underlay controller"
        if not (peers := self._peers(pod, offer)):
            return "there is no peer to make a path to"
        if (pod.uid, offer.origin) in self.run.unmitigated:
            failures = (self.run.mitigations.get(_pair(pod, peer, offer)) for peer in peers)
            return f"the underlay could not mitigate ({next(filter(None, failures), 'it failed')})"
        return ""

    async def _mitigate(self, pod: Pod, offer: Constraint) -> None:
        """Asks once for each pair of pods, whichever of the two comes first."""
        history = await self.history(pod, offer)
        since, helped = history.since or self.now, False
        for peer in self._peers(pod, offer):
            pair = _pair(pod, peer, offer)
            if pair not in self.run.mitigations:
                self.run.mitigations[pair] = await self._ask_underlay(pod, peer, offer, since)
            if self.run.mitigations[pair]:
                break  # Each further call could take as long to fail.
            helped = True
        if helped:
            change = conditions.mitigated(offer.origin, History(since, self.now))
            self._written[pod.key] = await conditions.write(self.api.client, pod, [change])
        self.run.unmitigated.add((pod.uid, offer.origin))  # Read only if it has no such condition.

    async def _ask_underlay(self, pod: Pod, peer: Peer, offer: Constraint, since: float) -> str:
        """Returns why it did nothing, if so."""
        other = self.planner.context.pods.get(peer.key) if peer.kind == "Pod" else None
        if other and since <= (await self.history(other, offer)).mitigated:
            return ""  # An earlier run has asked on the peer's behalf.
        releases = self.planner.simulation.service.policies.releases
        try:
            await mitigate(releases, pod, peer.node, other, len(self._violations(pod, offer)))
        except MitigationError as error:
            return str(error)
        self.run.done.append(Done(pod.key, "mitigate", f"had the path to {peer} repaired"))
        return ""

    async def _why_not_evicted(self, pod: Pod, destination: Destination | None) -> str:
        consent = self.run.delete_emptydir_data
        if why := await self.replacements.why_protected(pod, delete_emptydir_data=consent):
            return why
        if why := self.restraint.why_not(pod) or (_why_stuck(destination) if destination else ""):
            return why
        # A report foresees what the Eviction API would answer.
        if destination and is_ready(await self.planner.survey.manifest(pod)):
            for budget in self.planner.survey.budgets_of(pod):
                if not budget.allowed:
                    return f"PodDisruptionBudget {budget.key} allows no disruption now"
        return "" if self.run.evictions_left else "this run has reached --max-evictions"

    async def _evict(self, pod: Pod) -> Eviction | None:
        if _why_stuck(await self.destination(pod)):
            return None
        # The step is never recorded, and its command only tells a dead node from a live one.
        step = Step("rebalance", "evict", pod.node, "", (StepPod(pod.key, pod.uid, pod.owner),))
        evictions, key = Evictions(self.api, step), workload_of(pod)
        if why := await evictions.why_not_yet():
            self.run.refusals[pod.uid] = why
            return None
        earlier, entry = self.log.entries.get(key), await self.restraint.entry_for(pod)
        entry = structs.replace(entry, at=await self.api.client.time())
        await self.log.save(key, entry)
        self.restraint.evicted(pod, entry)  # Also if the reply is lost.
        if why := await evictions.evict(pod.key, pod.uid):
            self.run.refusals[pod.uid] = why
            await self.log.save(key, earlier)
            return None
        self.run.evictions_left -= 1
        await self.destination(pod, take_room=True)
        cause = _in_words(self.report.violations_of(pod))
        self.run.done.append(Done(pod.key, "evict", f"evicted from {pod.node}, where {cause}"))
        await self._tell_its_owner(pod, f"Evicted from {pod.node}, where {cause}.")
        return entry

    async def _tell_its_owner(self, pod: Pod, message: str) -> None:
        subject = {"namespace": pod.namespace, "name": name_of(pod.key), "uid": pod.uid}
        event = {
            "metadata": {"name": f"{pod.uid}.eviction"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **subject},
            "type": "Normal",
            "reason": "PolicyEviction",
            "message": message[:MESSAGE_LENGTH],
            "source": {"component": USER_AGENT},
            **dict.fromkeys(["firstTimestamp", "lastTimestamp"], conditions.timestamp(self.now)),
            "count": 1,
        }
        with contextlib.suppress(ApiError):  # The command's own output says it too.
            await self.api.client.create(EVENTS.path(f"{pod.namespace}/"), event)


def _pair(pod: Pod, peer: Peer, offer: Constraint) -> tuple[str, frozenset[str]]:
    return offer.origin, frozenset([pod.key, peer.key])


def _why_stuck(destination: Destination) -> str:
    if node := destination.relapse:
        return f"its replacement could land on {node}, which placement does not refuse"
    return "" if destination.nodes else "its replacement would have no better node"


def _in_words(findings: Sequence[Finding]) -> str:
    return "; ".join(map(str, findings))
