"""What a plugin says about a workload."""

import enum
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from msgspec import Struct

from extender.engine.budget import Awaited
from extender.engine.messages import clipped
from extender.engine.nodes import Mask, Values
from extender.engine.signals import Topic

Workload_contra = TypeVar("Workload_contra", contravariant=True)

LONGEST_REASON = 600
"""A reply repeats it for each node."""


class Verb(enum.Enum):
    """The call that a decision answers."""

    FILTER = enum.auto()
    PREEMPT = enum.auto()


class Refusal(Struct, eq=False):
    rule: str
    """One of a small, fixed set of names."""
    words: str | Callable[[], str]
    """Most filters refuse no node, so a reason may be put into words on demand."""

    @property
    def reason(self) -> str:
        """For people. The same for every node that the rule refuses, so they can be counted."""
        if not isinstance(self.words, str):
            self.words = self.words()
        return clipped(self.words, LONGEST_REASON)


class FilterKind(enum.Enum):
    """What it means for a node to fail a filter."""

    FINAL = enum.auto()
    """The workload does not fit there."""
    UNANSWERED = enum.auto()
    """Not known until someone whom `PluginResult.ask` calls has answered."""
    PROVISIONAL = enum.auto()
    """Not known yet, because it rests on a tentative reservation or a guess. It evicts nobody."""
    QUEUED = enum.auto()
    """Provisional, and only sets the order in which workloads get the same answer."""
    UNPREPARED = enum.auto()
    """The node would do, once `PluginResult.prepare` has patched the workload's claims."""


class NodeFilter(Struct):
    """One test, applied to all nodes at once."""

    passes: Mask
    refusal: Refusal
    kind: FilterKind = FilterKind.FINAL
    figures: Callable[[int], str] | None = None
    """The numbers behind it for the node at a position, for people."""
    lack: "Lack | None" = None


def passing(nodes: Mask, filters: Iterable[NodeFilter]) -> Mask:
    for node_filter in filters:
        nodes = nodes & node_filter.passes
    return nodes


class Lack(Struct, frozen=True):
    """How far each node is from passing."""

    amounts: Callable[[], Values]
    in_words: Callable[[int], str]


@dataclass(frozen=True, slots=True)
class FeasibleNodes:
    """What the whole decision knows, for a plugin that has to choose nodes by itself."""

    viable: Mask
    """The nodes that will pass once the workload's claims are patched."""
    offered: Mask
    allowed: Mask
    """Those that no other plugin refuses."""
    scores: Values
    """0-10 for the viable ones."""


class PluginResult:
    """One plugin's view of one workload, over all nodes. It is void after the next `await`."""

    proportional = False
    """Whether its scores are amounts, so that a small lead is worth little."""

    def __init__(self, ranking: Values | None = None) -> None:
        self._ranking = ranking
        self.filters: list[NodeFilter] = []
        """The first that a node fails gives its reason."""
        self.depends_on: set[Topic] = set()
        """Every change that could let another node pass."""
        self.unconfirmed: set[Topic] = set()
        """Inputs that look out of date, and are worth reading again from their source."""
        self.remark: Callable[[int], str] | None = None
        """Why the node at a position ranks where it does, for people."""
        self.notes: Callable[[], list[str]] = list
        """What looks like a mistake, though it refuses no node."""
        self.retry_on_timer = False
        """Set when a refusal has a cause that no topic reports."""
        self.one_node_only = False
        """Earlier reservations for the workload went unused, so only its best node is to pass."""
        self.under_way = False
        """Its claims are being patched, so another attempt could only wait for that."""

    def scores(self) -> Values | None:
        """Higher is better, on any scale. None means no preference.

        This alone may be called later, and then still speaks of the moment of `assess`.
        """
        return self._ranking

    def ask(self, verb: Verb) -> list[Awaited]:
        """Start the calls that unanswered filters need. Returns those worth a short wait."""
        return []

    def settling(self, contended: Mask) -> list[Awaited]:
        """What is likely to resolve the provisional filters on these nodes within moments."""
        return []

    def conclude(self, passed: Mask, verb: Verb) -> None:
        """The workload gets a final answer from this result, and is not parked."""

    def hold(self, passed: Mask, verb: Verb) -> None:
        """Reserve what the workload needs on these nodes, in place of its earlier reservations."""

    def prepare(self, feasible: FeasibleNodes, verb: Verb) -> None:
        """Instead of `hold`, when only unprepared claims keep the workload out."""


class Plugin(Protocol[Workload_contra]):
    @abstractmethod
    def assess(self, workload: Workload_contra, offered: Mask) -> PluginResult | None:
        """Reads memory and changes nothing. None means the workload is no concern of ours."""
