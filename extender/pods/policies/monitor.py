"""Notices when a running pod's rules stop holding, and says so in Events, conditions and a metric.

A change only marks its namespace, which is then judged afresh between the verbs. Only the leader
does this, and a new one starts from the caches and the pods' conditions.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from prometheus_client import Gauge

from extender.engine.pacing import TokenBucket
from extender.engine.signals import pause_until
from extender.kube.client import ApiError
from extender.kube.indexes import namespace_of
from extender.kube.resources import ENDPOINTS
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.policies import conditions, topology
from extender.pods.policies.compliance import Compliance, Finding, Inquiry, Report, Steps, Subject
from extender.pods.policies.evaluations import Evaluator
from extender.pods.policies.records import OFFERS, POLICIES
from extender.pods.policies.turns import SharedRate, TimeShare

log = structlog.get_logger()

PAUSE = 1.0
"""Between two looks at one namespace, so that a burst of changes costs few."""
RETRY_AFTER = 10.0
CALLS_PER_SECOND = 50
WRITES_PER_SECOND = 10
"""Both for all namespaces together."""
EVENT_RATE, EVENT_BURST = 1.0, 50
"""For one namespace."""
MOST_RULE_LABELS = 100
"""Tenants name rules. Beyond so many, those with the fewest pods are counted as `other`."""


@dataclass(frozen=True, slots=True)
class _Shared:
    context: Context
    compliance: Compliance
    evaluator: Evaluator
    time: TimeShare
    calls: SharedRate
    writes: SharedRate
    count: Callable[[Counter[str], Counter[str]], None]
    """Gets a namespace's old and new number of violating pods, by rule."""


class Monitor:
    def __init__(self, context: Context, compliance: Compliance, evaluator: Evaluator) -> None:
        self._context = context
        self._compliance = compliance
        calls, writes = SharedRate(CALLS_PER_SECOND), SharedRate(WRITES_PER_SECOND)
        time = TimeShare(context.clock)
        self._shared = _Shared(context, compliance, evaluator, time, calls, writes, self._count)
        self._watched: dict[str, _Namespace] = {}
        self._new: set[str] = set()
        """Namespaces that may need watching."""
        self._wake = asyncio.Event()
        self._violating: Counter[str] = Counter()
        self._labels: set[str] = set()
        self._gauge = Gauge(
            "extender_policy_violations",
            "Running pods for which a rule does not hold, by the rule's name.",
            ["rule"],
            registry=context.metrics,
        )
        self._count(Counter(), Counter())
        context.pods.subscribe(self._on_pod)
        context.nodes.subscribe(self._on_node)
        context.cache.stores[OFFERS.kind].subscribe(lambda key, *_: self._mark(namespace_of(key)))
        for kind in (POLICIES.kind, ENDPOINTS.kind):
            context.cache.stores[kind].subscribe(self._on_dependency)
        compliance.directory.listeners.append(self._mark_all)

    def start(self) -> None:
        """We lead, for the first time or again."""
        for namespace in {*self._compliance.namespaces(), *self._watched}:
            self._mark(namespace)

    async def run(self) -> None:
        running: set[asyncio.Task[None]] = set()
        self.start()
        try:
            while True:
                self._wake.clear()
                if not self._context.acting:
                    self._new.clear()
                    for task in running:
                        task.cancel()
                while self._new:
                    name = self._new.pop()
                    self._watched[name] = watch = _Namespace(name, self._shared)
                    running.add(task := asyncio.create_task(watch.run()))
                    task.add_done_callback(running.discard)
                    task.add_done_callback(partial(self._forget, name))
                await pause_until(self._wake, PAUSE if running else math.inf)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _forget(self, namespace: str, task: asyncio.Task[None]) -> None:
        if self._watched.pop(namespace).stale or task.cancelled():
            self._mark(namespace)

    def _mark(self, namespace: str) -> None:
        if watch := self._watched.get(namespace):
            watch.mark_stale()
        elif self._context.acting:
            self._new.add(namespace)
            self._wake.set()

    def _mark_all(self) -> None:
        for watch in self._watched.values():
            watch.mark_stale()

    def _on_dependency(self, key: str, _old: object, _new: object) -> None:
        if watch := self._watched.get(namespace_of(key)):
            watch.mark_stale()

    def _on_node(self, _name: str, old: Node | None, new: Node | None) -> None:
        if not (old and new and old.labels == new.labels):
            self._mark_all()

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if not self._context.acting or not ((new and new.node) or (old and old.node)):
            return
        namespace = namespace_of(key)
        concerned = namespace in self._watched or (new and self._compliance.may_apply(new))
        if concerned and not (old and new and _what_matters(old) == _what_matters(new)):
            self._mark(namespace)

    def _count(self, old: Counter[str], new: Counter[str]) -> None:
        self._violating = self._violating + new - old
        shown = Counter(dict(self._violating.most_common(MOST_RULE_LABELS)))
        if rest := self._violating.total() - shown.total():
            shown["other"] += rest
        labels = {topology.RULE_NAME, *self._context.options.providers, *shown}
        for rule in self._labels - labels:
            self._gauge.remove(rule)
        for rule in labels:
            self._gauge.labels(rule).set(shown[rule])
        self._labels = labels


def _what_matters(pod: Pod) -> tuple[object, ...]:
    return pod.node, pod.live, pod.labels, pod.annotations, pod.conditions


class _Namespace:
    """Watches one namespace, until none of its pods has rules or a condition of ours."""

    def __init__(self, name: str, shared: _Shared) -> None:
        self._name = name
        self._shared = shared
        self._context = shared.context
        self.stale = True
        self._wake = asyncio.Event()
        self._report = Report()
        self._answers: dict[Subject, dict[str, Finding | None]] = {}
        """The providers' latest, by an inquiry's subject and the pod's UID."""
        self._next_round: dict[Subject, float] = {}
        self._jobs: dict[str, asyncio.Task[None]] = {}
        """The round of each provider's address, and the writing of conditions."""
        self._counts: Counter[str] = Counter()
        self._told: dict[str, str] = {}
        self._untold: dict[str, tuple[Pod, str, list[Finding]]] = {}
        """Both by UID: the rules that a pod's Event named, and the pods that are owed one."""
        self._events = TokenBucket(EVENT_RATE, EVENT_BURST, self._context.clock)
        self._unwritten: dict[str, tuple[Pod, list[Finding]]] = {}

    def mark_stale(self) -> None:
        self.stale = True
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                with self._context.faults.shield("the monitor of policies"):
                    await self._look()
                await asyncio.sleep(PAUSE)
                busy = self._jobs or self._timer("retry") in self._context.deadlines
                if not (self._report.constraints or self._report.problems or busy):
                    return
                await self._wake.wait()
        finally:
            self._shared.count(self._counts, Counter())
            for timer in ("round", "retry"):
                self._context.deadlines.cancel(self._timer(timer))
            for job in self._jobs.values():
                job.cancel()

    def _timer(self, purpose: str) -> Hashable:
        return "monitor of policies", self._name, purpose

    async def _look(self) -> None:
        if self.stale:
            self.stale, report = False, Report()
            await self._shared.time.run(self._shared.compliance.survey(self._name, report))
            await self._shared.time.run(self._conclude(report))
            self._report = report
        await self._shared.time.run(self._begin_rounds())
        self._post_events()
        if self._unwritten:
            self._begin("conditions", self._write_conditions)

    def _conclude(self, report: Report) -> Steps:
        """Adds the providers' answers, and works out what there is to say."""
        yield from self._add_answers(report)
        counts: Counter[str] = Counter()
        told, untold, unwritten = {}, {}, {}
        now = self._context.unix_time()
        for pod in report.pods:
            findings = report.findings.get(pod.key, [])
            if findings and pod.uid in self._told:
                told[pod.uid] = self._told[pod.uid]
            if violated := report.violations_of(pod):
                counts.update({each.rule.name for each in violated})
                rules = str(hash(frozenset((f.constraint.origin, f.rule) for f in violated)))
                if told.get(pod.uid) != rules:
                    untold[pod.uid] = pod, rules, violated
            known = (findings or pod.conditions) and pod.key not in report.problems
            if known and conditions.changes_for(pod, findings, now):
                unwritten[pod.key] = pod, findings
            yield
        # Those that were waiting already come first, and the last is the next to be told.
        self._untold = {uid: untold[uid] for uid in self._untold if uid in untold} | untold
        self._told, self._unwritten = told, unwritten
        if counts != self._counts:
            self._shared.count(self._counts, counts)
            self._counts = counts

    def _add_answers(self, report: Report) -> Steps:
        """Also forgets the answers about pods and rules that have gone."""
        answers, rounds = {}, {}
        for inquiry in report.inquiries:
            subject = inquiry.subject
            known = answers[subject] = self._answers.setdefault(subject, {})
            unasked = Finding(*subject, False, "its provider has not been asked yet")
            peers = {peer for some in inquiry.peers.values() for peer in some}
            for pod in inquiry.pods:
                finding = known.get(pod.uid, unasked)
                if finding and finding.peers and peers.isdisjoint(finding.peers):
                    finding = unasked  # Those peers have moved or gone since.
                if finding:
                    report.findings[pod.key].append(finding)
                yield
            for uid in known.keys() - {pod.uid for pod in inquiry.pods}:
                del known[uid]
            rounds[subject] = self._next_round.get(subject, 0)
        self._answers, self._next_round = answers, rounds

    def _begin_rounds(self) -> Steps:
        now, soonest = self._context.clock(), math.inf
        due: dict[str, list[Inquiry]] = defaultdict(list)
        for inquiry in self._report.inquiries:
            # A round that is still running wakes us when it ends.
            if inquiry.address not in self._jobs:
                if self._next_round.get(inquiry.subject, 0) <= now:
                    self._next_round[inquiry.subject] = now + inquiry.constraint.enforcement.period
                    due[inquiry.address].append(inquiry)
                soonest = min(soonest, self._next_round[inquiry.subject])
            yield
        before_call = partial(self._shared.calls.wait, self._name)
        for address, inquiries in due.items():
            ask = partial(self._shared.evaluator.ask, inquiries, self._take, before_call)
            self._begin(address, ask)
        self._context.deadlines.at(self._timer("round"), soonest, self._wake.set)

    def _take(self, inquiry: Inquiry, pod: Pod, finding: Finding | None) -> None:
        def gist(finding: Finding | None) -> object:
            return finding and (finding.violated, finding.peers)

        if (known := self._answers.get(inquiry.subject)) is not None:
            if pod.uid not in known or gist(known[pod.uid]) != gist(finding):
                self.mark_stale()
            known[pod.uid] = finding

    def _begin(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def job() -> None:
            with self._context.faults.shield("the monitor of policies"):
                await work()
            del self._jobs[name]
            self._wake.set()

        if name not in self._jobs:
            self._jobs[name] = asyncio.create_task(job())

    def _post_events(self) -> None:
        """The newest violation first, so that a large workload's do not hide it."""
        while self._untold and not self._events.delay():
            _, (pod, rules, violated) = self._untold.popitem()
            message = f"On {pod.node}, {'; '.join(map(str, violated))}."
            gist = f"{rules} {hash(tuple(each.peers for each in violated))}"
            self._context.warn(pod, conditions.VIOLATED, message, gist)
            self._told[pod.uid] = rules
            self._events.take()
        if self._untold:
            self._wake.set()

    async def _write_conditions(self) -> None:
        while self._unwritten:
            await self._shared.writes.wait(self._name)
            if not (self._unwritten and self._context.acting):
                return
            key, (judged, findings) = self._unwritten.popitem()
            if not (pod := self._context.cached(judged)):
                continue
            try:
                if changes := conditions.changes_for(pod, findings, self._context.unix_time()):
                    await conditions.write(self._context.client, pod, changes)
            except ApiError as error:
                if not conditions.has_gone(error):
                    log.warning("cannot record a violation", pod=key, error=str(error))
                    timer = self._timer("retry")
                    self._context.deadlines.after(timer, RETRY_AFTER, self.mark_stale)
