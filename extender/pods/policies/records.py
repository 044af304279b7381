"""What we read of Turnbuckle's objects."""

import contextlib
from dataclasses import dataclass

from extender.kube.fields import FieldError, Fields
from extender.kube.resources import Resource
from extender.kube.selectors import MOST_TERMS, MOST_VALUES, Selector, read_selector

_API = "constraint.ciena.com/v1alpha1"
POLICIES = Resource("ConstraintPolicy", _API, "constraintpolicies", custom=True)
OFFERS = Resource("ConstraintPolicyOffer", _API, "constraintpolicyoffers", custom=True)

LONGEST_FIELD = 8192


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


@dataclass(frozen=True, slots=True)
class PolicyOffer:
    targets: tuple[Target, ...]
    policies: tuple[str, ...]
    size: int
    """The work of matching its targets."""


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
    targets = tuple(
        Target(target.text("kind"), read_selector(target.child("labelSelector")))
        for target in spec.children("targets")
        # An absent selector selects nothing, and other kinds say nothing about nodes.
        if target.has("labelSelector") and target.text("kind") in ("Pod", "Endpoint")
    )
    size = sum(target.selector.size for target in targets)
    values = sum(len(each.values) for target in targets for each in target.selector.requirements)
    if size - len(targets) > MOST_TERMS or values > MOST_VALUES:
        raise FieldError(f"spec.targets has over {MOST_TERMS:,} terms or {MOST_VALUES:,} values")
    return PolicyOffer(targets, spec.texts("policies"), size)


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
    return PolicyOffer((Target("Pod", every_pod),), (), every_pod.size)
