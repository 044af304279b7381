"""Works out which rules apply to a pod, and relative to whom."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from extender.engine.plugins import Refusal
from extender.engine.rules import Blocked, Rule
from extender.engine.spelling import suggestion
from extender.kube.indexes import Index, by_namespace, name_of, namespace_of
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import Lookup
from extender.pods.policies import records
from extender.pods.policies.annotations import AnnotationReader
from extender.pods.policies.records import Enforcement, PolicyOffer, PolicyRule, Target

MAX_RULES = 64
"""Per pod: each can be a call to a provider."""
ANNOTATED = "the pod's annotations"
WORK_PER_OFFER = 20
"""What an offer that applies costs beyond its terms."""
_ONLY_REPORTED = Enforcement()


ANNOTATION: Rule[Any] = Rule(
    "annotation",
    requires="The pod's annotations are well formed",
    waits_for="valid annotations",
    remedy="correct the annotation",
    pod_at_fault=True,
)
POLICY: Rule[Any] = Rule(
    "policy",
    requires="Its policies exist, and the node meets their rules",
    waits_for="its rules to be met",
    remedy="create or loosen the policy, or move its peers",
)


def refusal(rule: Rule[Any], origin: str, why: str) -> Refusal:
    return rule.refusal(f"node(s) refused by {origin}: {why}")


@dataclass(frozen=True, slots=True)
class Constraint:
    """One offer, or all of a pod's annotations."""

    origin: str
    rules: tuple[PolicyRule, ...]
    peers: tuple[Target, ...]
    targets: tuple[Target, ...] = ()
    """All of an offer's, with those that select the pod."""
    enforcement: Enforcement = _ONLY_REPORTED

    @property
    def is_offer(self) -> bool:
        return self.origin != ANNOTATED


def _needed_labels(key: str, offer: PolicyOffer) -> set[str]:
    """A pod that the offer selects has one of these labels. The bare namespace stands for none."""
    namespace = namespace_of(key)
    terms: set[str] = set()
    for target in offer.targets:
        if target.kind == "Pod":
            exact = [r for r in target.selector.requirements if r.operator == "In" and r.values]
            if needed := min(exact, key=lambda each: (len(each.values), each.key), default=None):
                terms.update(f"{namespace} {needed.key}={value}" for value in needed.values)
            else:
                terms.add(namespace)
    return terms


class Constraints:
    def __init__(self, context: Context) -> None:
        self._policies = context.cache.watch(records.POLICIES, records.read_policy)
        self._policies_in = by_namespace(self._policies)
        self._offers = offers = context.cache.watch(records.OFFERS, records.read_offer)
        offers.fallback = records.offer_fallback
        self._offers_in = by_namespace(offers, context.signals.emit)
        self._offers_needing = Index(offers, "needed label", _needed_labels)
        self._annotations = AnnotationReader()

    def has_offer(self, pod: Pod, work: WorkLimit) -> bool:
        """Raises Blocked."""
        return any(self._offers_for(pod, work))

    def may_apply(self, pod: Pod) -> bool:
        return bool(pod.annotations or self._offers_in[pod.namespace])

    def offers_in(self, namespace: str) -> list[PolicyOffer]:
        return list(self._offers_in[namespace].values())

    def of(self, pod: Pod, work: WorkLimit) -> list[Constraint]:
        """Raises Blocked."""
        constraints = []
        Lookup(work.result).all(self._offers_in, pod.namespace)
        for key, offer, peers in self._offers_for(pod, work):
            origin = f"offer {name_of(key)}"
            if key in self._offers.unreadable:
                Lookup(work.result).find(self._offers, key)  # Raises Blocked, with the cause.
            if problem := max(target.selector.problem for target in offer.targets):
                raise Blocked(refusal(POLICY, origin, f"a labelSelector is invalid: {problem}"))
            rules = self._rules(pod, origin, offer.policies, (), work)
            constraints.append(Constraint(origin, rules, peers, offer.targets, offer.enforcement))
        if pod.annotations:
            try:
                annotations = self._annotations.read(pod.annotations, work)
            except ValueError as error:
                raise Blocked(ANNOTATION.refusal(f"node(s) refused: {error}")) from error
            if rules := self._rules(pod, ANNOTATED, annotations.policies, annotations.rules, work):
                selector = annotations.peers
                peers = (Target("Pod", selector, "destination"),) if selector else ()
                constraints.append(Constraint(ANNOTATED, rules, peers))
        if sum(len(constraint.rules) for constraint in constraints) > MAX_RULES:
            raise Blocked(POLICY.refusal(f"node(s) refused: over {MAX_RULES} rules apply"))
        return constraints

    def _offers_for(
        self, pod: Pod, work: WorkLimit
    ) -> Iterator[tuple[str, PolicyOffer, tuple[Target, ...]]]:
        namespace = pod.namespace
        if not self._offers_in[namespace]:
            return
        candidates: dict[str, PolicyOffer] = {}
        for term in (namespace, *(f"{namespace} {k}={v}" for k, v in pod.labels.items())):
            work.spend(len(self._offers_needing[term]), "offers")
            candidates.update(self._offers_needing[term])
        for key, offer in sorted(candidates.items()):
            work.spend(offer.size, "offers")
            others = tuple(
                target
                for target in offer.targets
                if target.kind != "Pod" or not target.selector.matches(pod.labels)
            )
            if len(others) < len(offer.targets):
                work.spend(WORK_PER_OFFER, "offers")
                yield key, offer, others

    def _rules(
        self,
        pod: Pod,
        origin: str,
        policies: Iterable[str],
        inline: Iterable[PolicyRule],
        work: WorkLimit,
    ) -> tuple[PolicyRule, ...]:
        """Each distinct rule once. Two of one name both apply, since either may be stricter."""
        rules: list[PolicyRule] = []
        for name in policies:
            policy = Lookup(work.result).find(self._policies, f"{pod.namespace}/{name}")
            if not policy:
                hint = suggestion(name, map(name_of, self._policies_in[pod.namespace]))
                why = f"ConstraintPolicy {name[:253]} does not exist in {pod.namespace}{hint}"
                raise Blocked(refusal(POLICY, origin, why))
            work.spend(2 + len(policy.rules), "policies")
            rules += policy.rules
        return tuple(dict.fromkeys([*rules, *inline]))
