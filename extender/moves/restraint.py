"""Keeps cures from looping: each eviction must be seen to have helped before the next.

Until then nothing else is evicted under any offer of the evicted pod, so two workloads that are
each other's peers neither swap places nor chase each other.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import structs

from extender.engine.rules import Blocked
from extender.kube.fields import Fields
from extender.kube.indexes import namespace_of
from extender.moves.api import is_deleting, uid_of
from extender.moves.eviction_log import Eviction, EvictionLog, digest, workload_of
from extender.moves.planner import Planner
from extender.moves.survey import is_ready
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.pod import Pod, controller_of
from extender.pods.policies.compliance import Report

DAY = 24 * 3600.0
EVICTIONS_PER_MEMBER = 3
"""Even if each one helped for a while. Then the workload is left alone for a day."""
EVICTION_LIMIT = 60.0
"""A pod that is still there this long after its entry was saved has not been evicted."""
CREATION_LIMIT = 600.0
"""A workload that is still a pod short after this long has been scaled down, or deleted."""
ENTRIES_PER_NAMESPACE = 100
"""So that one tenant cannot fill the ConfigMap."""


def members_of(entry: Eviction, pods: Iterable[Fields]) -> list[Fields]:
    return [
        pod
        for pod in pods
        if controller_of(pod.child("metadata")) == entry.owner
        and not is_deleting(pod)
        and pod.child("status").text("phase") not in ("Succeeded", "Failed")
    ]


def why_not_back(entry: Eviction, members: Sequence[Fields], now: float) -> str:
    if any(uid_of(each) == entry.uid for each in members):
        return f"pod {entry.pod} is being evicted"
    if len(members) < entry.members and now < entry.at + CREATION_LIMIT:
        return f"the replacement of pod {entry.pod} has not been made yet"
    if not all(each.child("spec").text("nodeName") for each in members):
        return f"the replacement of pod {entry.pod} has no node yet"
    if sum(map(is_ready, members)) < min(entry.ready, len(members)):
        return f"the replacement of pod {entry.pod} is not Ready yet"
    return ""


class Restraint:
    """For one look at the cluster."""

    def __init__(self, planner: Planner, report: Report, log: EvictionLog, now: float) -> None:
        self._planner = planner
        self._report = report
        self._log = log
        self._now = now
        self._held: dict[str, str] = {}
        """Why, by the key of a workload or the digest of an offer."""
        self._members: dict[str, list[Pod]] = defaultdict(list)
        for pod in planner.context.pods:
            if pod.owner and pod.live:
                self._members[workload_of(pod)].append(pod)
        self._peers = planner.simulation.service.policies.cost_sources.peers

    async def review(self, namespace: str, *, save: bool) -> None:
        """Find out what has come of the logged evictions in one namespace, or in all."""
        ours = self._planner.context.options.scheduler_names
        for key, entry in list(self._log.entries.items()):
            # Another installation's pods are not judged here, and would seem to comply.
            foreign = any(pod.scheduler not in ours for pod in self._members[key])
            if foreign or namespace not in ("", namespace_of(entry.pod)):
                continue
            if not entry.settled and (why := await self._why_unsettled(key, entry)):
                self._hold(key, entry, why)
                continue
            kept = structs.replace(entry, settled=True) if self._now < entry.at + DAY else None
            if save and kept != entry:
                await self._log.save(key, kept)
            self._log.remember(key, kept)

    def why_not(self, pod: Pod) -> str:
        key = workload_of(pod)
        if why := next(filter(None, map(self._held.get, (key, *self._offers_of(pod)))), ""):
            return why
        if entry := self._log.entries.get(key):
            if entry.count >= EVICTIONS_PER_MEMBER * len(self._members[key]):
                return f"its workload has had {entry.count} evictions, and is left alone for a day"
            return ""
        neighbours = sum(namespace_of(e.pod) == pod.namespace for e in self._log.entries.values())
        if neighbours >= ENTRIES_PER_NAMESPACE:
            return f"{neighbours} workloads of its namespace have had evictions within a day"
        return ""

    async def entry_for(self, pod: Pod) -> Eviction:
        key = workload_of(pod)
        members, earlier = self._members[key], self._log.entries.get(key)
        return Eviction(
            pod=pod.key,
            uid=pod.uid,
            owner=pod.owner,
            at=self._now,
            offers=self._offers_of(pod),
            members=len(members),
            ready=sum(map(is_ready, await self._manifests(members))),
            violating=sum(bool(self._report.violations_of(each)) for each in members),
            situation=self._situation(members),
            count=1 + (earlier.count if earlier else 0),
        )

    def evicted(self, pod: Pod, entry: Eviction) -> None:
        self._hold(workload_of(pod), entry, f"pod {entry.pod} has just been evicted")

    def _hold(self, key: str, entry: Eviction, why: str) -> None:
        self._held |= dict.fromkeys((key, *entry.offers), why)

    async def _why_unsettled(self, key: str, entry: Eviction) -> str:
        members = self._members[key]
        if any(pod.uid == entry.uid for pod in members) and self._now > entry.at + EVICTION_LIMIT:
            return ""
        if why := why_not_back(entry, await self._manifests(members), self._now):
            return why
        if any(not pod.node for pod in members):  # The manifests were read a moment later.
            return f"the replacement of pod {entry.pod} has not been judged yet"
        if self._situation(members) != entry.situation:
            return ""
        report = self._report
        if sum(bool(report.violations_of(pod)) for pod in members) >= entry.violating:
            return f"evicting pod {entry.pod} did not help, and no peer or rule has changed since"
        if sum(bool(report.findings.get(pod.key)) for pod in members) >= entry.violating:
            return f"it is not known yet whether evicting pod {entry.pod} helped"
        return ""

    async def _manifests(self, pods: Sequence[Pod]) -> list[Fields]:
        manifests = [await self._planner.survey.manifest(pod) for pod in pods]
        return [each for each in manifests if each and not is_deleting(each)]

    def _offers_of(self, pod: Pod) -> tuple[str, ...]:
        offers = (each for each in self._report.constraints.get(pod.key, ()) if each.is_offer)
        return tuple(digest(f"{pod.namespace}/{each.origin}") for each in offers)

    def _situation(self, members: Sequence[Pod]) -> str:
        constraints = {c: p for p in members for c in self._report.constraints.get(p.key, ())}
        facts = set()
        for constraint, pod in constraints.items():
            if constraint.is_offer:
                with contextlib.suppress(Blocked):
                    nodes = self._peers.find(pod, constraint.peers, NoWorkLimit()).nodes
                    facts.add(f"{constraint.origin} {constraint.rules} {sorted(nodes)}")
        return digest("\n".join(sorted(facts)))
