"""The wording shared by every storage refusal.

kube-scheduler puts a count in front and groups nodes by identical text, so a reason never holds
a node's name or figures.
"""

from collections.abc import Sequence
from typing import Any

from extender.engine.messages import some_of
from extender.engine.plugins import Refusal
from extender.engine.rules import Blocked, Rule
from extender.pods.cluster.claims import Claim


def named(claims: Claim | Sequence[Claim]) -> str:
    names = [claims.name] if isinstance(claims, Claim) else [claim.name for claim in claims]
    return f"claim{'s' if len(names) > 1 else ''} {some_of(names)}"


def refusal(rule: Rule[Any], claims: Claim | Sequence[Claim], why: str) -> Refusal:
    return rule.refusal(lambda: f"node(s) refused {named(claims)}: {why}")


def blocked(rule: Rule[Any], claims: Claim | Sequence[Claim], why: str) -> Blocked:
    return Blocked(refusal(rule, claims, why))


def not_yet(rule: Rule[Any], claims: Claim | Sequence[Claim], why: str) -> Refusal:
    return rule.refusal(lambda: f"node(s) cannot take {named(claims)} yet: {why}")
