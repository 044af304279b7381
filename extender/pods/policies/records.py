"""What we read of Turnbuckle's objects."""

import contextlib
from dataclasses import dataclass

import durationpy

from extender.kube.fields import FieldError, Fields
from extender.kube.resources import Resource
from extender.kube.selectors import MOST_TERMS, MOST_VALUES, Selector, read_selector

_API = "constraint.ciena.com/v1alpha1"
POLICIES = Resource("ConstraintPolicy", _API, "constraintpolicies", custom=True)
OFFERS = Resource("ConstraintPolicyOffer", _API, "constraintpolicyoffers", custom=True)

LONGEST_FIELD = 8192
DEFAULT_PERIOD = 10.0
PERIOD_FOR_ZERO = 60.0
"""Both are Turnbuckle's."""
SHORTEST_PERIOD = 1.0


@dataclass(frozen=True, slots=True)
class PolicyRule:
    name: str
    request: str
    limit: str

    def __str__(self) -> str:
        return f"rule {self.name}" + (f" (limit {self.limit})" if self.limit else "")


@dataclass(frozen=True, slots=True)
class Policy:
    rules: tuple[PolicyRule, ...]


@dataclass(frozen=True, slots=True)
class Target:
    kind: str
    selector: Selector
    name: str = ""
    """By which a provider knows its object. No two targets of an offer share one."""


@dataclass(frozen=True, slots=True)
class Enforcement:
    """How an offer is kept true once its pods run. Times are in seconds."""

    period: float = DEFAULT_PERIOD
    grace: float | None = None
    """None if it is missing or malformed, and then nothing is done about a violation."""
    violation_policy: str = "Ignore"

    @property
    def cures(self) -> bool:
        return self.violation_policy in ("Mediate", "Evict")


@dataclass(frozen=True, slots=True)
class PolicyOffer:
    targets: tuple[Target, ...]
    policies: tuple[str, ...]
    size: int
    """The work of matching its targets."""
    enforcement: Enforcement


def read_policy(policy: Fields) -> Policy:
    policy.child("spec").limit("rules", MOST_TERMS)
    return Policy(tuple(map(_read_rule, policy.child("spec").children("rules"))))


def _read_rule(rule: Fields) -> PolicyRule:
    texts = rule.required_text("name"), rule.text("request"), rule.text("limit")
    if max(map(len, texts)) > LONGEST_FIELD:
        raise FieldError(f"a rule's name, request or limit is over {LONGEST_FIELD:,} characters")
    return PolicyRule(*texts)


def read_offer(offer: Fields) -> PolicyOffer:
    spec = offer.child("spec")
    spec.limit("targets", MOST_TERMS)
    spec.limit("policies", MOST_TERMS)
    named: dict[str, Target] = {}
    for number, target in enumerate(spec.children("targets"), start=1):
        # An absent selector selects nothing, and other kinds say nothing about nodes.
        if target.has("labelSelector") and target.text("kind") in ("Pod", "Endpoint"):
            name = _lenient_text(target, "name") or "default"
            while name in named:
                name += f"-{number}"
            selector = read_selector(target.child("labelSelector"))
            named[name] = Target(target.text("kind"), selector, name)
    targets = tuple(named.values())
    size = sum(target.selector.size for target in targets)
    values = sum(len(each.values) for target in targets for each in target.selector.requirements)
    if size - len(targets) > MOST_TERMS or values > MOST_VALUES:
        raise FieldError(f"spec.targets has over {MOST_TERMS:,} terms or {MOST_VALUES:,} values")
    return PolicyOffer(targets, spec.texts("policies"), size, _read_enforcement(spec))


def _lenient_text(fields: Fields, key: str) -> str:
    """For a field that placement does not need, and that so must not make the offer unreadable."""
    value = fields.data.get(key)
    return value[:253] if isinstance(value, str) else ""


def _seconds(spec: Fields, key: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if (seconds := durationpy.from_str(_lenient_text(spec, key)).total_seconds()) >= 0:
            return float(seconds)
    return None


def _read_enforcement(spec: Fields) -> Enforcement:
    period = _seconds(spec, "period")
    return Enforcement(
        DEFAULT_PERIOD if period is None else max(period or PERIOD_FOR_ZERO, SHORTEST_PERIOD),
        _seconds(spec, "grace"),
        _lenient_text(spec, "violationPolicy") or "Ignore",
    )


def offer_fallback(offer: Fields) -> PolicyOffer:
    """Stands for an unreadable offer, and selects every pod that it may be meant for.

    The Pod targets' `matchLabels` narrow that down, if they can be read. Otherwise it is all pods.
    """
    with contextlib.suppress(ValueError):
        offer.child("spec").limit("targets", MOST_TERMS)
        selectors = [
            target.child("labelSelector")
            for target in offer.child("spec").children("targets")
            if target.has("labelSelector") and target.text("kind") == "Pod"
        ]
        targets = []
        for selector in selectors:
            selector.limit("matchLabels", MOST_TERMS)
            # Leaving out a label only selects more pods.
            labels = list(selector.text_map("matchLabels").items())[: MOST_TERMS // len(selectors)]
            targets.append({"kind": "Pod", "labelSelector": {"matchLabels": dict(labels)}})
        return read_offer(Fields({"spec": {"targets": targets}}))
    every_pod = Selector(frozenset())
    return PolicyOffer((Target("Pod", every_pod),), (), every_pod.size, Enforcement())
