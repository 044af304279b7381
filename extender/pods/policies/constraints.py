"""Works out which rules apply to a pod, and relative to whom."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from extender.engine.plugins import Refusal
from extender.engine.spelling import suggestion
from extender.kube.indexes import by_namespace, name_of
from extender.pods.context import Context
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import Pod
from extender.pods.policies import records
from extender.pods.policies.annotations import read_wishes
from extender.pods.policies.records import Rule, Target

MAX_RULES = 64
"""Per pod: each can be a call to a provider."""
ANNOTATED = "the pod's annotations"


def refusal(rule: str, origin: str, why: str) -> Refusal:
    return Refusal(rule, f"node(s) refused by {origin}: {why}")


@dataclass(frozen=True, slots=True)
class Constraint:
    """One offer, or all of a pod's annotations."""

    origin: str
    rules: tuple[Rule, ...]
    peers: tuple[Target, ...]

    @property
    def is_offer(self) -> bool:
        return self.origin != ANNOTATED


class Constraints:
    def __init__(self, context: Context) -> None:
        self._policies = context.cache.watch(records.POLICIES, records.read_policy)
        self._policies_in = by_namespace(self._policies)
        offers = context.cache.watch(records.OFFERS, records.read_offer)
        self._offers_in = by_namespace(offers, context.signals.emit)

    def has_offer(self, pod: Pod) -> bool:
        return any(self._offers_for(pod))

    def of(self, pod: Pod, lookup: Lookup) -> list[Constraint]:
        """Raises Blocked."""
        constraints = []
        lookup.all(self._offers_in, pod.namespace)
        for origin, offer, peers in self._offers_for(pod):
            if problem := max(target.selector.problem for target in offer.targets):
                raise Blocked(refusal("policy", origin, f"a labelSelector is invalid: {problem}"))
            rules = self._rules(pod, origin, offer.policies, (), lookup)
            constraints.append(Constraint(origin, rules, peers))
        if pod.annotations:
            try:
                wishes = read_wishes(pod.annotations)
            except ValueError as error:
                raise Blocked(Refusal("annotation", f"node(s) refused: {error}")) from error
            if rules := self._rules(pod, ANNOTATED, wishes.policies, wishes.rules, lookup):
                peers = (Target("Pod", wishes.peers),) if wishes.peers else ()
                constraints.append(Constraint(ANNOTATED, rules, peers))
        if sum(len(constraint.rules) for constraint in constraints) > MAX_RULES:
            raise Blocked(Refusal("policy", f"node(s) refused: over {MAX_RULES} rules apply"))
        return constraints

    def _offers_for(
        self, pod: Pod
    ) -> Iterator[tuple[str, records.PolicyOffer, tuple[Target, ...]]]:
        for key, offer in sorted(self._offers_in[pod.namespace].items()):
            others = tuple(
                target
                for target in offer.targets
                if target.kind != "Pod" or not target.selector.matches(pod.labels)
            )
            if len(others) < len(offer.targets):
                yield f"offer {name_of(key)}", offer, others

    def _rules(
        self, pod: Pod, origin: str, policies: Iterable[str], inline: Iterable[Rule], lookup: Lookup
    ) -> tuple[Rule, ...]:
        """Each distinct rule once. Two of one name both apply, since either may be stricter."""
        rules: list[Rule] = []
        for name in policies:
            policy = lookup.find(self._policies, f"{pod.namespace}/{name}")
            if not policy:
                hint = suggestion(name, map(name_of, self._policies_in[pod.namespace]))
                why = f"ConstraintPolicy {name[:253]} does not exist in {pod.namespace}{hint}"
                raise Blocked(refusal("policy", origin, why))
            rules += policy.rules
        return tuple(dict.fromkeys([*rules, *inline]))
