"""Asks providers whether their rules hold for running pods.

It shares only the connections with placement's calls: no slot, no budget and no count of failures.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence

from cachetools import LRUCache

from extender.kube.indexes import name_of
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.policies.channels import CallError, Channels
from extender.pods.policies.compliance import Finding, Inquiry, Peer, Report, Subject
from extender.pods.policies.questions import ComplianceQuestion

CALLS_AT_ONCE = 8
"""To one provider, for one namespace."""
FAILURES_TO_STOP = 3
"""In a row, for one rule. Its other pods are then unknown until the next round."""
REMEMBERED_ANSWERS = 2000
"""In one round, so that the second pod of a pair costs no call."""
COMMAND_LIMIT = 120.0
"""Seconds that a command gives the providers, so that a tenant's slow one stops no other's cure."""

_HOLDS = ("Compliant", "Limit")
_FAILED = ""
"""In place of a level."""
_KINDS = {"Pod": "Pod", "Endpoint": "Endpoints"}

Take = Callable[[Inquiry, Pod, Finding | None], None]
"""Gets None if the rule holds for the pod."""


def _questions(inquiry: Inquiry, pod: Pod) -> Iterator[tuple[ComplianceQuestion, list[Peer]]]:
    """Each peer is in one at least. With several targets, not every combination is asked about."""
    constraint = inquiry.constraint
    own = {t.name for t in constraint.targets} - {t.name for t in constraint.peers} or {"source"}
    others = {
        target: rest
        for target, peers in inquiry.peers.items()
        if (rest := [peer for peer in peers if (peer.kind, peer.key) != ("Pod", pod.key)])
    }
    for turn in range(max(map(len, others.values()), default=0 if constraint.peers else 1)):
        chosen = {target: peers[turn % len(peers)] for target, peers in others.items()}
        targets = [(target, "Pod", name_of(pod.key)) for target in own]
        targets += ((target, _KINDS[p.kind], name_of(p.key)) for target, p in chosen.items())
        yield (
            ComplianceQuestion(pod.namespace, inquiry.rule, frozenset(targets)),
            [*chosen.values()],
        )


class Evaluator:
    def __init__(self, context: Context, channels: Channels) -> None:
        self._context = context
        self._channels = channels

    async def complete(self, report: Report) -> None:
        """For a command: adds every provider's findings."""
        answers: dict[tuple[Subject, str], Finding | None] = {}

        def take(inquiry: Inquiry, pod: Pod, finding: Finding | None) -> None:
            answers[inquiry.subject, pod.key] = finding

        lanes: dict[tuple[str, str], list[Inquiry]] = defaultdict(list)
        for inquiry in report.inquiries:
            lanes[inquiry.address, inquiry.pods[0].namespace].append(inquiry)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(COMMAND_LIMIT), asyncio.TaskGroup() as tasks:
                for lane in lanes.values():
                    tasks.create_task(self.ask(lane, take))
        for inquiry in report.inquiries:
            why = f"its provider had not got to the pod after {COMMAND_LIMIT:g} s"
            too_late = Finding(*inquiry.subject, False, why)
            for pod in inquiry.pods:
                if finding := answers.get((inquiry.subject, pod.key), too_late):
                    report.findings[pod.key].append(finding)

    async def ask(
        self,
        inquiries: Sequence[Inquiry],
        take: Take,
        before_call: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """One round, for inquiries with one address."""
        work = ((inquiry, pod) for inquiry in inquiries for pod in inquiry.pods)
        one_round = _Round(self._channels, self._context.options.call_timeout, before_call)

        async def work_off() -> None:
            for inquiry, pod in work:
                take(inquiry, pod, await one_round.judge(inquiry, pod))

        async with asyncio.TaskGroup() as tasks:
            for _ in range(CALLS_AT_ONCE):
                tasks.create_task(work_off())


class _Round:
    def __init__(
        self, channels: Channels, timeout: float, before_call: Callable[[], Awaitable[None]] | None
    ) -> None:
        self._channels = channels
        self._timeout = timeout
        self._before_call = before_call
        self._answers: LRUCache[ComplianceQuestion, asyncio.Future[tuple[str, str]]] = LRUCache(
            REMEMBERED_ANSWERS
        )
        self._failures: dict[str, list[str]] = {}
        """By the rule's name: those since its last answer."""

    async def judge(self, inquiry: Inquiry, pod: Pod) -> Finding | None:
        """A violation with one peer stands, whatever is unknown about another."""
        violating: dict[Peer, None] = {}
        violation = unknown = None
        await asyncio.sleep(0)  # A pod may need no call, and there may be thousands.
        for question, peers in _questions(inquiry, pod):
            level, reason = await self._answer(inquiry.address, question)
            if level == "Violation":
                violation = violation or reason
                violating |= dict.fromkeys(peers)
            elif level == _FAILED:
                unknown = f"its provider failed: {reason}"
                if self._has_stopped(question):
                    break
            elif level not in _HOLDS:
                unknown = f"its provider says {level}: {reason}".removesuffix(": ")
        if violation is not None:
            return Finding(*inquiry.subject, True, violation, tuple(violating), len(violating))
        return Finding(*inquiry.subject, False, unknown) if unknown else None

    def _has_stopped(self, question: ComplianceQuestion) -> bool:
        return len(self._failures.get(question.rule.name, ())) >= FAILURES_TO_STOP

    async def _answer(self, address: str, question: ComplianceQuestion) -> tuple[str, str]:
        if asked := self._answers.get(question):
            return await asked
        answer = self._answers[question] = asyncio.Future[tuple[str, str]]()
        answer.set_result(await self._call(address, question))
        return answer.result()

    async def _call(self, address: str, question: ComplianceQuestion) -> tuple[str, str]:
        if self._has_stopped(question):
            return _FAILED, self._failures[question.rule.name][-1]
        if self._before_call:
            await self._before_call()
        try:
            answer = await question.send(self._channels.to(address), self._timeout)
        except CallError as error:
            self._failures.setdefault(question.rule.name, []).append(str(error))
            return _FAILED, str(error)
        self._failures.pop(question.rule.name, None)
        return answer
