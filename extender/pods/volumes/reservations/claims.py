"""Keeps each claim's record up to date, and with it the claim's reservation.

The watches have no mutual order, so every step here works whichever of them is ahead.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from extender.engine.ledger import Phase
from extender.engine.nodes import UNKNOWN
from extender.kube.resources import CLAIMS
from extender.pods.cluster.claims import Claim, volume_for
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.demand import Planner
from extender.pods.volumes.reservations.allowance import Allowance
from extender.pods.volumes.reservations.phases import outcome_of
from extender.pods.volumes.reservations.records import (
    Answer,
    AnswerKind,
    ClaimRecord,
    Destination,
)
from extender.pods.volumes.reservations.writer import ReservationWriter
from extender.pods.volumes.storage import Storage

WATCH_SKEW = 0.5
"""Seconds to wait for one watch to report what another implies."""
OWN_WRITE_LIMIT = 1.0
"""Seconds within which a write of ours to a claim lands."""
NOMINATION_LIMIT = 5.0
"""kube-scheduler writes the nomination straight after preempt, unless it drops the preemption."""


class Reservations:
    def __init__(self, storage: Storage, planner: Planner, writer: ReservationWriter) -> None:
        self._context = context = storage.context
        self._storage = storage
        self._planner = planner
        self._writer = writer
        self._clock = context.clock
        self.records: dict[str, ClaimRecord] = {}
        """By the name of the volume. Only this class changes them."""
        self.in_quiet_period = False
        """We have just begun to lead, so a claim's new node may be one that another passed."""
        self.on_stall: Callable[[ClaimRecord], None] = lambda _: None
        context.pods.subscribe(self._on_pod)
        storage.claims.subscribe(self._on_claim)
        storage.on_class.append(self._on_class)
        storage.on_volume.append(self._on_volume)
        storage.on_report.append(self._on_report)

    def rebuild(self) -> None:
        """The caches are filled. A claim may have been listed before its class or its source."""
        for record in list(self.records.values()):
            if claim := record.claim:
                record.approved |= bool(claim.selected_node)
                with self._context.guard(claim):
                    self._update(record)

    def allowance_of(self, volume: str) -> Allowance | None:
        return record.allowance if (record := self.records.get(volume)) else None

    def is_answered_for_others(self, volume: str, pod: Pod) -> bool:
        """Whether another pod with the same claim is ahead of this one."""
        record = self.records.get(volume)
        return bool(record and record.answer and record.answer.pods - {pod.uid})

    def answer(self, pod: Pod, answer: Answer, *, progress: bool = False) -> None:
        """Reserve on the answer's nodes. `progress` gives the claim all of its time anew."""
        record, now = self._record_of(answer.volume.claim), self._clock()
        timeout = self._context.options.hold_timeout
        if answer.kind is AnswerKind.INHERITED:
            expires = now + timeout
        else:
            if progress or not record.allowance:
                record.allowance = Allowance(timeout, timeout, now)
            expires = record.allowance.begin(now, preparing=answer.kind is AnswerKind.PREPARING)
        if answer.kind is AnswerKind.PREEMPTING:
            expires = min(expires, now + NOMINATION_LIMIT)
        record.approved |= answer.kind in (AnswerKind.PASSED, AnswerKind.PREPARING)
        pods = (record.answer.pods if record.answer else frozenset()) | {pod.uid}
        record.answer = replace(answer, pods=pods, expires=expires)
        self._update(record)

    def withdraw(self, pod: Pod, kind: AnswerKind | None = None) -> None:
        """No write is still to come from the pod's last attempt, or from one of that kind."""
        for record, answer in self._answers_for(pod):
            if kind in (None, answer.kind):
                others = answer.pods - {pod.uid}
                self._set_answer(record, replace(answer, pods=others) if others else None)

    def narrow(self, pod: Pod, node: str, seconds: float = math.inf) -> None:
        """The pod's node is known, though its claims do not show it yet."""
        for record, answer in self._answers_for(pod):
            alone = answer.pods == {pod.uid} and not self._storage.needs_peers(answer.volume)
            nodes = self._storage.index.only([node]) if alone else answer.nodes
            expires = min(answer.expires, self._clock() + seconds)
            self._set_answer(
                record, replace(answer, nodes=nodes, expires=expires, likeliest=UNKNOWN)
            )

    def set_destination(self, pod: Pod, destination: Destination | None) -> None:
        for claim in self._storage.claims_of(pod):
            name = claim.future_volume
            if destination and name in destination.volumes:
                record = self._record_of(claim)
                if record.destinations.get(pod.uid) != destination:
                    record.destinations[pod.uid] = destination
                    self._update(record)
            elif (had := self.records.get(name)) and had.destinations.pop(pod.uid, None):
                self._update(had)

    def destination_of(self, pod: Pod) -> Destination | None:
        found = (record.destinations.get(pod.uid) for record in self._records_of(pod))
        return next(filter(None, found), None)

    def _records_of(self, pod: Pod) -> list[ClaimRecord]:
        found = (self.records.get(claim.future_volume) for claim in self._storage.claims_of(pod))
        return list(filter(None, found))

    def _answers_for(self, pod: Pod) -> Iterator[tuple[ClaimRecord, Answer]]:
        for record in self._records_of(pod):
            if record.answer and pod.uid in record.answer.pods and not record.selected_node:
                yield record, record.answer

    def _record_of(self, claim: Claim) -> ClaimRecord:
        name = claim.future_volume
        record = self.records.get(name) or self.records.setdefault(name, ClaimRecord(name))
        record.claim = claim
        return record

    def _set_answer(self, record: ClaimRecord, answer: Answer | None) -> None:
        record.answer = answer
        if not answer and record.allowance:
            record.allowance.pause(self._clock())
        self._update(record)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not self.records or not (pod := new or old):
            return
        if not new:
            for record, answer in self._answers_for(pod):
                self._outlive_pod(record, answer)
        if new and new.node:
            for record, _ in self._answers_for(new):
                record.allowance = None
            self.narrow(new, new.node, WATCH_SKEW)
        if not (old and new and (old.live, old.node) == (new.live, new.node)):
            for record in self._records_of(pod):
                if record.selected_node:
                    self._update(record)

    def _outlive_pod(self, record: ClaimRecord, answer: Answer) -> None:
        """The pod is deleted, but a write to its claim may be queued, and will still land."""
        now = self._clock()
        if answer.kind is AnswerKind.PREPARING:
            record.allowance = None
            expires = min(answer.expires, now + OWN_WRITE_LIMIT)
            self._set_answer(record, replace(answer, expires=expires))
        elif (
            answer.kind is AnswerKind.PASSED
            and record.allowance
            and (later := record.allowance.outlive_pod(now))
        ):
            self._set_answer(record, replace(answer, expires=later))

    def _on_claim(self, _key: str, old: Claim | None, new: Claim | None) -> None:
        for name in {volume_for(each.helps) for each in (old, new) if each and each.helps}:
            self._recompute(name)
        if old and not new:
            # The provisioner may be making the volume all the same.
            self._close(old.future_volume, WATCH_SKEW)
        if not new or (old and old.volume_name):
            return
        if new.volume_name and not (old and new.volume_name == new.future_volume):
            self._close(new.future_volume, 0)
            return
        if not (new.selected_node or new.future_volume in self.records):
            return
        record = self._record_of(new)
        if new.selected_node and new.selected_node != (old.selected_node if old else ""):
            self._select(record)
        if new.volume_name:
            self._close(record.name, self._context.options.hold_timeout)
        else:
            self._update(record)

    def _select(self, record: ClaimRecord) -> None:
        """The claim has got its node, which is what our answer waited for."""
        ours = record.answer is not None or not self._context.acting
        if ours:  # A node that is named again by hand renews no time limit.
            record.settled_at, record.unwanted_since = self._clock(), math.inf
        record.approved = ours or self.in_quiet_period
        record.answer = record.allowance = None

    def _close(self, name: str, seconds: float) -> None:
        if record := self.records.get(name):
            record.closes_at = self._clock() + (seconds if record.selected_node else 0)
            self._update(record)

    def _on_volume(self, name: str, existed: bool) -> None:
        record = self.records.get(name) or ClaimRecord(name)
        appeared = not existed and self._storage.exists(name)
        if appeared and record.answer and not self._storage.needs_peers(record.answer.volume):
            record.answer = record.allowance = None
        self._update(record)

    def _on_class(self, name: str) -> None:
        for record in list(self.records.values()):
            if (claim := record.claim) and claim.storage_class == name:
                with self._context.guard(claim):
                    self._update(record)

    def _on_report(self, nodes: Sequence[str]) -> None:
        """A node that gains room can still be picked for a replica whose node is open."""
        storage, at = self._storage, self._storage.index.find(nodes[0])
        for name, reservation in list(storage.ledger.tentative.items()):
            if (
                reservation.nodes
                and not storage.ledger.candidates_of(reservation)[at]
                and (record := self.records.get(name))
                and record.planned
                and storage.has_room_for(name, record.planned, nodes[0])
            ):
                self._update(record)

    def _recompute(self, name: str) -> None:
        if record := self.records.get(name):
            self._update(record)

    def _update(self, record: ClaimRecord) -> None:
        now, name = self._clock(), record.name
        self._expire(record, now)
        self._read_facts(record, now)
        outcome = outcome_of(record, self._storage, now)
        earlier_stall, record.stall, allowance = record.stall, outcome.stall, record.allowance
        moments = [outcome.valid_until, record.closes_at]
        moments += [record.answer.expires] if record.answer else []
        moments += [allowance.forgotten_at, allowance.backoff_ends] if allowance else []
        outcome = replace(outcome, valid_until=min(each for each in moments if each > now))
        made = outcome.reservation and outcome.reservation.phase is Phase.PROVISIONED
        remembers = record.answer or allowance or record.destinations
        if (record.claim and (remembers or record.settled_at < math.inf)) or (
            record.placed and not made
        ):
            self.records[name] = record
        else:
            self.records.pop(name, None)
        self._writer.write(name, outcome, partial(self._recompute, name))
        if record.stall and record.stall is not earlier_stall:
            self.on_stall(record)

    def _expire(self, record: ClaimRecord, now: float) -> None:
        closing = record.closes_at < math.inf
        if closing and (record.closes_at <= now or self._storage.exists(record.name)):
            record.claim = record.answer = record.allowance = None
            record.closes_at, record.destinations = math.inf, {}
        if record.answer and record.answer.expires <= now:
            record.answer = None
            if record.allowance:
                record.allowance.pause(now)
        if (allowance := record.allowance) and record.claim:
            if allowance.forgotten_at <= now:
                record.allowance = None
            if -math.inf < allowance.backoff_ends <= now:
                allowance.backoff_ends = -math.inf
                self._context.signals.emit((CLAIMS.kind, record.claim.key))

    def _read_facts(self, record: ClaimRecord, now: float) -> None:
        storage, claim, node = self._storage, record.claim, record.selected_node
        placed = storage.placed_volume(record.name)
        record.placed = placed if placed and not placed.deleted else None
        record.planned, possible = self._planner.plan(claim) if claim and node else (None, False)
        pinned = any(each.nominated_at is None for each in record.destinations.values())
        if node or placed or pinned:
            record.settled_at = min(record.settled_at, now)
        used = claim and (storage.waiting[claim.key] or storage.users.runs_on(claim.key, node))
        if used and possible:
            record.unwanted_since = math.inf
        elif node or placed:
            record.unwanted_since = min(record.unwanted_since, now)
