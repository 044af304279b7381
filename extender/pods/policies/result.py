"""Prices the offered nodes under one pod's constraints."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from extender.engine.budget import Awaited
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult, Verb, passing
from extender.engine.rules import Blocked, Rule
from extender.engine.signals import Topic
from extender.engine.spelling import suggestion
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.matches import NODES_PER_TERM
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.policies import topology
from extender.pods.policies.calls import Call, Caller, answer_to
from extender.pods.policies.constraints import POLICY, Constraint, refusal
from extender.pods.policies.directory import DIRECTORY, PROVIDER_LABEL, Directory
from extender.pods.policies.peers import PeerTracker
from extender.pods.policies.questions import CostQuestion, Path, PathQuestion, Question
from extender.pods.policies.records import PolicyRule
from extender.pods.policies.underlay.allocation import Allocation

T = TypeVar("T")


PEER: Rule[Any] = Rule(
    "peer",
    requires="Each peer that is being placed has its node",
    waits_for="its peers' nodes to be known",
    remedy="nothing",
)
PROVIDER: Rule[Any] = Rule(
    "provider",
    requires="Each rule's provider has answered",
    waits_for="the provider's answer",
    remedy="check that it runs, and can be reached from here",
)
UNDERLAY: Rule[Any] = Rule(
    "underlay",
    requires="Where no node meets an offer, the underlay has a path",
    waits_for="an underlay path",
    remedy="check the underlay controller",
)


@dataclass(frozen=True, slots=True)
class CostSources:
    context: Context
    peers: PeerTracker
    topology: topology.Topology
    directory: Directory
    caller: Caller
    underlay: Allocation


@dataclass(frozen=True, slots=True)
class _Quote:
    rule: PolicyRule
    costs: Values
    """Negative where the rule refuses the node, or has not priced it."""
    answered: Mask

    def figures(self, at: int) -> str:
        return f"{self.rule.name} costs {self.costs[at]}" if self.costs[at] >= 0 else ""


class _Failed(Exception):
    """There is nobody to ask, or they failed."""


def _no_peers(constraints: list[Constraint]) -> list[str]:
    return [
        f"no peer matches {' or '.join(str(target.selector) for target in each.peers)}, "
        f"so the rules of {each.origin} hold the pod near nothing"
        for each in constraints
    ]


class PolicyResult(PluginResult):
    def __init__(self, pod: Pod, offered: Mask, cost_sources: CostSources) -> None:
        super().__init__()
        self._pod = pod
        self._offered = offered
        self._sources = cost_sources
        self._index = cost_sources.context.index
        self._options = cost_sources.context.options
        self._costs: list[Values] = []
        self._arriving: list[Awaited] = []
        self._asked: list[Topic] = []
        self._unanswered: list[Question[Any]] = []
        self._used: list[Call[Any]] = []
        self._paths: list[dict[str, Path]] = []
        self._peerless: list[Constraint] = []
        self.notes = partial(_no_peers, self._peerless)

    def add(self, constraint: Constraint, work: WorkLimit) -> None:
        """Raises Blocked."""
        peers = self._sources.peers.find(self._pod, constraint.peers, work)
        if peers.arriving and constraint.rules:
            self._arriving += peers.arriving
            why = f"node(s) cannot be judged by {constraint.origin} yet: a peer is being placed"
            nowhere = self._index.nowhere()
            self.filters.append(NodeFilter(nowhere, PEER.refusal(why), FilterKind.PROVISIONAL))
            return
        work.spend(len(constraint.rules) * len(peers.nodes) // NODES_PER_TERM, "peers")
        nodes = tuple(sorted(peers.nodes))
        if constraint.peers and not nodes:
            self._peerless.append(constraint)
        # An underlay path can stand in for providers' rules, but it moves no node to another zone.
        fixed, provided = [], []
        for rule in constraint.rules:
            if rule.name == topology.RULE_NAME and rule.name not in self._options.providers:
                fixed.append(self._built_in(constraint, rule, nodes))
            elif quote := self._provided(constraint, rule, nodes):
                provided.append(quote)
        self._require(constraint, fixed)
        if (path_costs := self._underlay_costs(constraint, provided, nodes)) is None:
            self._require(constraint, provided)
            costs = [quote.costs for quote in (*fixed, *provided)]
        else:
            costs = [*(quote.costs for quote in fixed), path_costs]
        if costs:
            self._costs.append(np.sum(costs, axis=0) // len(costs))

    def scores(self) -> Values | None:
        """By the mean of the constraints' costs, which ranks as their sum does."""
        passes = passing(self._offered, self.filters)
        if not self._costs or not passes.any():
            return None
        total = np.sum(self._costs, axis=0)
        scores: Values = np.where(passes, -total, -total[passes].max() - 1)
        return scores

    def ask(self, verb: Verb) -> list[Awaited]:
        self.retry_on_timer |= bool(self._unanswered)
        asked = [self._sources.caller.ask(each, self._offered) for each in self._unanswered]
        return list(filter(None, asked))

    def settling(self, contended: Mask) -> list[Awaited]:
        return self._arriving

    def hold(self, passed: Mask, verb: Verb) -> None:
        if verb is Verb.FILTER and passed.any():
            self._sources.underlay.plan(self._pod, self._paths)

    def conclude(self, passed: Mask, verb: Verb) -> None:
        caller = self._sources.caller
        evicting = verb is Verb.PREEMPT and passed.any()
        for call in self._used:
            (caller.keep if evicting else caller.use)(call)
        if verb is Verb.FILTER and self._asked and not self._unanswered:
            refusing = (c.refusal for c in self.filters if not some(self._offered & c.passes))
            standing = next(refusing, None)
            for answer in self._asked:
                caller.refusals.pop(answer, None)
                if standing:
                    caller.refusals[answer] = standing

    def _require(self, constraint: Constraint, quotes: list[_Quote]) -> None:
        for quote in quotes:
            met = (quote.costs >= 0) | ~quote.answered
            unmet = refusal(POLICY, constraint.origin, f"{quote.rule} is not met")
            self.filters.append(NodeFilter(met, unmet, figures=quote.figures))

    def _built_in(self, constraint: Constraint, rule: PolicyRule, peers: tuple[str, ...]) -> _Quote:
        self.depends_on.add(topology.TOPOLOGY)
        try:
            costs = self._sources.topology.costs(rule, peers)
        except ValueError as error:
            raise Blocked(refusal(POLICY, constraint.origin, str(error))) from error
        return _Quote(rule, costs, ~self._index.nowhere())

    def _provided(
        self, constraint: Constraint, rule: PolicyRule, peers: tuple[str, ...]
    ) -> _Quote | None:
        self.depends_on.add(DIRECTORY)
        try:
            question = CostQuestion(self._provider(rule), self._pod.key, self._pod.uid, rule, peers)
            calls, answered = self._answers(
                question, constraint, f"the provider of rule {rule.name}"
            )
        except _Failed as failure:
            if self._fails_open(rule):
                return None
            self.retry_on_timer = True
            raise Blocked(refusal(PROVIDER, constraint.origin, str(failure))) from failure
        costs = np.full(len(self._index), -1, np.int64)
        for call, answer in calls:
            costs[call.positions] = answer
        self.retry_on_timer |= bool((self._offered & answered & (costs < 0)).any())
        return _Quote(rule, costs, answered)

    def _fails_open(self, rule: PolicyRule) -> bool:
        return bool(self._options.fail_open_rules & {rule.name, "*"})

    def _provider(self, rule: PolicyRule) -> str:
        directory, namespace = self._sources.directory, self._pod.namespace
        if address := directory.provider(rule.name, namespace):
            return address
        if self._fails_open(rule):  # Nobody would read a hint.
            raise _Failed
        hint = suggestion(
            rule.name, itertools.chain([topology.RULE_NAME], directory.rules(namespace))
        )
        label = f"{PROVIDER_LABEL}{rule.name}=enabled"
        advice = f"; label a Service in {namespace} or a trusted namespace {label}"
        raise _Failed(f"rule {rule.name} has no provider{hint or advice}")

    def _answers(
        self, question: Question[T], constraint: Constraint, server: str
    ) -> tuple[list[tuple[Call[T], T]], Mask]:
        """The answers so far, and the nodes that they cover. The rest are refused meanwhile."""
        caller = self._sources.caller
        self.depends_on.add(answer_to(question))
        self._asked.append(answer_to(question))
        calls = caller.calls(question)
        answers = [(call, call.answer) for call in calls if call.answer is not None]
        answered = self._index.nowhere()
        for call, _ in answers:
            answered[call.positions] = True
            self._used.append(call)
        if (self._offered & ~answered).any():
            if failure := (calls and calls[-1].failure) or caller.circuit_open(question):
                raise _Failed(f"{server} failed: {failure}")
            self._unanswered.append(question)
            # The last refusal stands meanwhile: each new reason costs kube-scheduler a write.
            waiting = caller.refusals.get(answer_to(question)) or refusal(
                PROVIDER, constraint.origin, f"waiting for {server}"
            )
            self.filters.append(NodeFilter(answered, waiting, FilterKind.UNANSWERED))
        return answers, answered

    def _underlay_costs(
        self, constraint: Constraint, quotes: list[_Quote], peers: tuple[str, ...]
    ) -> Values | None:
        """If no offered node meets the quotes and there is a controller, its paths replace them."""
        address = self._sources.directory.underlay(self._pod.namespace)
        if not address or not quotes or not constraint.is_offer:
            return None
        may_meet = [(quote.costs >= 0) | ~quote.answered for quote in quotes]
        if np.logical_and.reduce([self._offered, *may_meet]).any():
            return None
        rules = tuple(quote.rule for quote in quotes)
        unmet = f"no node meets {' and '.join(map(str, rules))}"
        question = PathQuestion(
            address, self._pod.namespace, self._pod.uid, constraint.origin, rules, peers
        )
        try:
            calls, answered = self._answers(question, constraint, "the underlay controller")
        except _Failed as failure:
            raise Blocked(refusal(UNDERLAY, constraint.origin, f"{unmet}, and {failure}")) from None
        now = self._sources.context.unix_time()
        usable = (path for _, paths in calls for path in paths if path.expires > now)
        cheapest = {path.node: path for path in sorted(usable, key=lambda path: -path.cost)}
        self._paths.append(cheapest)
        costs = np.full(len(self._index), -1, np.int64)
        costs[self._index.positions(list(cheapest))] = [path.cost for path in cheapest.values()]
        why = f"{unmet}, and the underlay has no path there"
        self.filters.append(
            NodeFilter((costs >= 0) | ~answered, refusal(UNDERLAY, constraint.origin, why))
        )
        return costs
