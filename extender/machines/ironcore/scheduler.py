"""Takes waiting machines in turn, holds a slot for each, and writes its pool."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge

from extender.engine.deadlines import Deadlines
from extender.engine.decision import Decision
from extender.engine.ledger import Phase, Reservation, settled
from extender.engine.messages import some_of
from extender.engine.nodes import some
from extender.engine.pacing import Backoff, TokenBucket
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.signals import Clock, Topic
from extender.engine.verdicts import Verdict
from extender.engine.worker import Worker, Write
from extender.kube.client import REQUEST_TIMEOUT, UNREACHABLE, ApiError, KubeClient
from extender.kube.events import REPEAT_AFTER, EventPoster, Notice
from extender.kube.indexes import namespace_of
from extender.machines.ironcore.fleet import Fleet
from extender.machines.ironcore.records import MACHINES, Machine
from extender.machines.ironcore.rules import Rules

log = structlog.get_logger()

PATCH_RATE = 200
PATCHES_AT_ONCE = 16
MOST_WAITING = 1_000_000
POOLS_NAMED = 5
WAITS = "OutOfCapacity"
REJECTED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
"""What validation, a webhook or RBAC answers, and will answer again."""
REMINDER = Backoff(REPEAT_AFTER + 1, REPEAT_AFTER + 1)
"""Events expire, so a machine that still waits gets a new one."""


def why_it_waits(verdicts: Sequence[Verdict]) -> str:
    def pools(verdict: Verdict) -> str:
        named = [f"{p.name} ({p.figures})" if p.figures else p.name for p in verdict.nodes]
        return some_of(named, POOLS_NAMED)

    reasons = "; ".join(f"{verdict.reason}: {pools(verdict)}" for verdict in verdicts)
    return f"No machine pool can take it: {reasons or 'there are no machine pools'}"


class Scheduler:
    def __init__(
        self,
        client: KubeClient,
        fleet: Fleet,
        rules: Rules,
        events: EventPoster,
        metrics: CollectorRegistry,
        hold_timeout: float,
        clock: Clock,
    ) -> None:
        self._client = client
        self._fleet = fleet
        self._events = events
        self._hold_timeout = hold_timeout
        self._deadlines = Deadlines(clock)
        self._rules = rules
        self._waiting = RequeueMap[Machine](REMINDER, MOST_WAITING, clock, lambda _: None)
        self._bucket = TokenBucket(PATCH_RATE, PATCH_RATE, clock)
        self.worker = Worker(
            self._waiting, self, self._bucket, clock, max_in_flight=PATCHES_AT_ONCE
        )
        self._started = False
        fleet.signals.subscribe(self._on_signal)
        fleet.machines.subscribe(self._on_machine)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=metrics)

        self._placed = counter("extender_placements", "Machines given a pool.")
        self._failed = counter("extender_bind_failures", "Patches of a machine that failed.")
        self._refusals = counter(
            "extender_refusals", "Refusals of a machine in which a rule had a part.", "rule"
        )
        waiting = Gauge("extender_waiting_machines", "Machines without a pool.", registry=metrics)
        waiting.set_function(lambda: len(self._waiting))
        holds = Gauge("extender_holds", "Slots held for a patch.", registry=metrics)
        holds.set_function(lambda: len(fleet.ledger.tentative))

    def start(self) -> None:
        self._started = True
        waiting = (machine for machine in self._fleet.machines if machine.waiting)
        for machine in sorted(waiting, key=lambda machine: machine.age_order):
            self._enqueue(machine)

    def stop(self) -> None:
        """A standby keeps no queue."""
        self._started = False
        for entry in list(self._waiting):
            self._waiting.forget(entry.uid)

    def step(self) -> float:
        """Deal with one due machine. Returns how long there will be nothing to do."""
        if rest := self.worker.step():
            self._deadlines.run_due()
        return rest

    def attempt(self, entry: Entry[Machine], _cause: Cause) -> Write | None:
        decision = self._rules.decide(entry.item)
        if pool := self._choose(entry.item, decision):
            return self._place(entry, pool)
        self._refuse(entry.item, decision)
        return None

    def tenant(self, machine: Machine) -> str:
        return namespace_of(machine.key)

    def failed(self, machine: Machine, error: Exception) -> None:
        if not isinstance(error, ApiError):  # Those are reported where they arise.
            self._fleet.faults.failed(MACHINES, machine.key, machine.uid, error)

    def _choose(self, machine: Machine, decision: Decision) -> str | None:
        # A patch that got no answer may have landed, so its slot must not be given up for another.
        if hold := self._fleet.ledger.tentative.get(machine.uid):
            at = int(self._fleet.ledger.candidates_of(hold).argmax())
            return self._fleet.index.names[at] if decision.passed[at] else None
        return decision.best(self._fleet.candidates)

    def _place(self, entry: Entry[Machine], pool: str) -> Write:
        machine, only = entry.item, self._fleet.index.only([pool])
        slot = Reservation(Phase.TENTATIVE, {machine.machine_class: 1}, candidates=only)
        self._fleet.ledger.put(machine.uid, slot)
        self._deadlines.after(machine.uid, self._hold_timeout, partial(self._release, machine.uid))
        self._waiting.watch(entry, frozenset())
        return partial(self._patch, machine, pool)

    def _release(self, uid: str) -> None:
        """Give up the slot, unless the machine has got its pool meanwhile."""
        if uid in self._fleet.ledger.tentative:
            self._fleet.ledger.put(uid, None)

    def _refuse(self, machine: Machine, decision: Decision) -> None:
        topics = decision.depends_on | {settled(machine.uid)}
        self._waiting.record(machine.uid, machine, 0, topics, timed=True)
        if decision.undecided or some(decision.passed):
            return
        rules = [failed.refusal.rule for failed, _ in decision.failures()]
        for rule in rules:
            self._refusals.labels(rule).inc()
        # News is another set of rules or an edit, and not each change to one pool among many.
        dedupe_key = repr((rules, machine.selector, machine.tolerations))
        if self._events.should_post(machine.uid, WAITS, dedupe_key):
            message = why_it_waits(self._rules.verdicts(decision))
            self._events.warn(
                Notice(MACHINES, machine.key, machine.uid, WAITS, message, dedupe_key, "Normal")
            )

    async def _patch(self, machine: Machine, pool: str) -> None:
        # With the version, it fails on a machine that was bound or edited since we judged it.
        patch = {
            "metadata": {"resourceVersion": machine.version},
            "spec": {"machinePoolRef": {"name": pool}},
        }
        try:
            bound = await self._client.merge_patch(MACHINES.path(machine.key), patch)
        except ApiError as error:
            await self._recover(machine, pool, error)
            raise
        self._fleet.cache.accept(MACHINES.kind, bound)
        self._placed.inc()
        log.info("placed", machine=machine.key, pool=pool)

    async def _recover(self, machine: Machine, pool: str, error: ApiError) -> None:
        self._failed.inc()
        self._bucket.pause(error.retry_after)
        if error.status in REJECTED and self._fleet.machines.get(machine.key) == machine:
            self._fleet.backlog.mark_rejected(machine.uid)
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            message = f"Cannot set machinePoolRef to {pool}, and will try again: {error}"
            self._events.warn(Notice(MACHINES, machine.key, machine.uid, "FailedBinding", message))
        if error.status not in (UNREACHABLE, HTTPStatus.GATEWAY_TIMEOUT):
            with suppress(ApiError):  # Until we see that it is unbound, the slot stays held.
                await self._fleet.cache.refresh([(MACHINES.kind, machine.key)], REQUEST_TIMEOUT)
                self._release(machine.uid)

    def _enqueue(self, machine: Machine) -> None:
        self._waiting.record(machine.uid, machine, 0, frozenset(), timed=True)
        self._waiting.make_due(machine.uid, Cause.CHANGE)

    def _on_signal(self, topic: Topic) -> None:
        self._waiting.notify(topic)

    def _on_machine(self, _key: str, old: Machine | None, new: Machine | None) -> None:
        if old and not (new and new.uid == old.uid and new.waiting):
            self._waiting.forget(old.uid)
        if new and new.waiting and self._started:
            self._enqueue(new)
