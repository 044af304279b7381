"""A rule is one value: its name, its check, its words, and what a refused pod waits for."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from extender.engine.nodes import NodeIndex
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult, Refusal

State = TypeVar("State")
Other = TypeVar("Other")
Check = Callable[[State], Iterable[NodeFilter]]
"""Yields what a node must meet, or raises Blocked. Whatever it looks up wakes a refused pod."""


class Blocked(Exception):
    """No node can take the pod, or none for now if `provisional`."""

    def __init__(self, refusal: Refusal, *, provisional: bool = False) -> None:
        self.refusal = refusal
        self.provisional = provisional

    def apply_to(self, result: PluginResult, index: NodeIndex) -> PluginResult:
        """Make this the result's one reason, for every node."""
        kind = FilterKind.PROVISIONAL if self.provisional else FilterKind.FINAL
        result.filters = [NodeFilter(index.nowhere(), self.refusal, kind)]
        return result


class Stage(enum.IntEnum):
    """A node gets the reason of the first rule that it fails. These set that order."""

    NODE = enum.auto()
    DATA = enum.auto()
    ROOM = enum.auto()
    LAST = enum.auto()


@dataclass(frozen=True, slots=True)
class Rule(Generic[State]):
    name: str
    """Public: a label of the metrics, and a field of explain's JSON."""
    requires: str
    waits_for: str
    remedy: str
    check: Check[State] | None = None
    """None if its module applies it while it works out what the pod needs."""
    stage: Stage = Stage.LAST
    at_bind: bool = False
    """Its outcome can change after filter, so bind checks it again."""
    pod_at_fault: bool = False
    """A refusal is reported as one of an unreadable object."""

    def refusal(self, reason: str | Callable[[], str]) -> Refusal:
        return Refusal(self.name, reason)

    def checked_by(self, stage: Stage) -> Callable[[Check[Other]], "Rule[Other]"]:
        """Decorates a further check that refuses under this rule's name."""
        same: Rule[Any] = self
        return lambda check: replace(same, check=check, stage=stage, at_bind=False)


def rule(
    name: str,
    *,
    requires: str,
    waits_for: str,
    remedy: str,
    stage: Stage = Stage.LAST,
    at_bind: bool = False,
) -> Callable[[Check[State]], Rule[State]]:
    """Decorates a check."""
    return lambda check: Rule(name, requires, waits_for, remedy, check, stage, at_bind)


def by_name(rules: Iterable[Rule[Any]]) -> dict[str, Rule[Any]]:
    """Raises ValueError if two rules share a name and no more."""
    named: dict[str, Rule[Any]] = {}
    for each in rules:
        if named.setdefault(each.name, each).requires != each.requires:
            raise ValueError(f"two rules are named {each.name}")
    return named
