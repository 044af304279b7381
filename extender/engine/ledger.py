"""What each node reports as free, and what is reserved from it.

Whatever needs room has one key and one reservation. A node's report lists the keys that it
already accounts for, and a reservation is not deducted there. So nothing counts twice, and a
reservation counts again if an older report turns up.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from extender.engine.budget import BURST_SECONDS, FREE_WAIT, Awaited
from extender.engine.nodes import UNKNOWN, Column, Mask, NodeIndex, Positions, Values, some
from extender.engine.signals import Clock, Signals, Topic

Amounts = Mapping[str, int]
"""How much of each resource."""


def more_room(resource: str) -> Topic:
    """Some node has more of the resource, leaving tentative reservations aside."""
    return ("room", resource)


def less_in_doubt(resource: str) -> Topic:
    """A tentative reservation of the resource has ended, or a report has caught up."""
    return ("doubt", resource)


def settled(key: str) -> Topic:
    """The key's tentative reservation has ended or been replaced."""
    return ("settled", key)


@dataclass(frozen=True, slots=True)
class Supply:
    free: int
    listed: frozenset[str] = frozenset()
    """The keys that `free` already accounts for."""


class Phase(enum.Enum):
    TENTATIVE = enum.auto()
    """It may land on any of its candidates."""
    NOMINATED = enum.auto()
    """Its workload is nominated for a node."""
    ASSUMED = enum.auto()
    """Its nodes are settled, and it has yet to be made there."""
    PROVISIONED = enum.auto()
    """It exists, though its nodes may not report it yet."""


class Reservation(Struct, frozen=True, eq=False, gc=False):
    phase: Phase
    amounts: Amounts
    nodes: tuple[str, ...] = ()
    """Where it will be. Each name appears once."""
    priority: int | None = None
    """If set, those nodes are kept only against workloads of at most this priority."""
    candidates: Mask | None = None
    """The other nodes where it, or a further replica of it, may land."""
    likeliest: int = UNKNOWN
    """The position of the candidate that is expected to win, if any stands out."""
    decided_at: float = -math.inf
    """When the candidates were named, if the winner should show within moments."""


class Room(Struct, frozen=True):
    """One resource on every node, as one workload sees it: its own reservations are left out."""

    wanted: Values
    reported: Values
    after_assumed: Values
    """Less the reservations whose nodes are known."""
    after_tentative: Values
    """Less the tentative ones too."""
    expected: Values
    """The tentative reservations again, each only on its likeliest node."""
    wanted_everywhere: bool
    """False if some node may list all of it already."""

    def fits(self, free: Values) -> Mask:
        fits: Mask = self.wanted <= free
        return fits if self.wanted_everywhere else fits | (self.wanted == 0)


class _Account:
    """One resource."""

    def __init__(self, index: NodeIndex) -> None:
        self.free = Column(index, np.int64)
        self.reserved = Column(index, np.int64)
        self.unreported: dict[tuple[str, int], int] = {}
        """The parts of `reserved`, by key and position."""
        self.by_priority: dict[int, Column[np.int64]] = defaultdict(lambda: Column(index, np.int64))
        self.tentative = Column(index, np.int64)
        self.expected = Column(index, np.int64)
        self.listed: dict[int, frozenset[str]] = {}
        """By position: the keys that the node's report accounts for."""
        self.listed_on: dict[str, tuple[int, ...]] = {}
        """The same, by key."""
        self.supply_of = Column(index, np.intp)
        """For the nodes that draw on one supply: the position of the first. Else 0."""
        self.shared = False


class Ledger:
    def __init__(self, index: NodeIndex, signals: Signals, clock: Clock) -> None:
        self._index = index
        self._signals = signals
        self._clock = clock
        self._accounts: dict[str, _Account] = defaultdict(lambda: _Account(index))
        self._reported: dict[str, set[str]] = defaultdict(set)
        """The resources of each reporter."""
        self.reservations: dict[str, Reservation] = {}
        """Change it only with `put`."""
        self.tentative: dict[str, Reservation] = {}
        """The reservations that have candidates."""
        self.with_priority: dict[str, Reservation] = {}
        self._reserved_at = Column(index, np.float64, keeps_nodes=False)

    def report(self, node: str, supplies: Mapping[str, Supply], reporter: str = "") -> None:
        """Replace what that reporter says of a node. A resource left out is one that it lacks."""
        position = self._index.add(node)
        self._reported[reporter].update(supplies)
        for resource in self._reported[reporter]:
            account = self._accounts[resource]
            supply = supplies.get(resource, Supply(0))
            free, reserved = account.free.values, account.reserved.values
            was_free, was_reserved = free[position], reserved[position]
            free[position] = supply.free
            self._relist(resource, node, supply.listed)
            if free[position] - reserved[position] > was_free - was_reserved:
                self._signals.emit(more_room(resource))
            if free[position] != was_free or reserved[position] != was_reserved:
                self._signals.emit(less_in_doubt(resource))

    def report_common(self, resource: str, positions: Positions, free: int | None) -> None:
        """One supply that these nodes draw on together, and that lists nothing. None ends it."""
        account = self._accounts[resource]
        supply = positions[0] if len(positions) > 1 and free is not None else 0
        regrouped = some(account.supply_of.values[positions] != supply)
        was_free, free = account.free.values[positions], free or 0
        account.supply_of.values[positions], account.free.values[positions] = supply, free
        account.shared |= bool(supply)
        if regrouped or some(was_free < free):
            self._signals.emit(more_room(resource))
        if regrouped or some(was_free != free):
            self._signals.emit(less_in_doubt(resource))

    def put(self, key: str, new: Reservation | None) -> None:
        """Replace the key's reservation, or with None end it."""
        old = self.reservations.pop(key, None)
        was_tentative, was_ranked = self.tentative.pop(key, None), self.with_priority.pop(key, None)
        if new:
            self.reservations[key] = new
            if new.candidates is not None:
                self.tentative[key] = new
            if new.priority is not None:
                self.with_priority[key] = new
        change: dict[tuple[str, int], int] = defaultdict(int)
        for each, sign in ((old, -1), (new, +1)):
            if each:
                self._count(key, each, sign, change)
        for (resource, position), amount in change.items():
            self._reserve(resource, key, position, amount)
            if amount < 0:
                self._signals.emit(more_room(resource))
            elif old and new and old.phase is not new.phase:  # It has moved on, so it is not stuck.
                self._reserved_at.values[position] = self._clock()
        if was_ranked and not (new and (new.nodes, new.priority) == _terms(was_ranked)):
            for resource in was_ranked.amounts:
                self._signals.emit(more_room(resource))
        if was_tentative and not (new and new.candidates is was_tentative.candidates):
            self._signals.emit(settled(key))
            for resource in was_tentative.amounts:
                self._signals.emit(less_in_doubt(resource))

    def room(self, needs: Mapping[str, Amounts], priority: int) -> dict[str, Room]:
        """The room in each resource that a workload needs, given its amounts by key."""
        resources = dict.fromkeys(each for amounts in needs.values() for each in amounts)
        return {resource: self._room(resource, needs, priority) for resource in resources}

    def unreported(self, resource: str) -> Mapping[tuple[str, int], int]:
        """By key and position: what is reserved against everyone, and not yet reported."""
        return self._accounts[resource].unreported

    def assumed_on(self, node: str, resource: str) -> dict[str, int]:
        """By key: the part of `unreported` that comes out of this node's supply."""
        at, account = self._index.add(node), self._accounts[resource]
        supply_of, supply = account.supply_of.values, account.supply_of.values[at]
        parts = account.unreported.items()
        return {
            key: size
            for (key, on), size in parts
            if on == at or (supply and supply_of[on] == supply)
        }

    def candidates_of(self, reservation: Reservation) -> Mask:
        candidates = reservation.candidates
        if candidates is None:
            return self._index.nowhere()
        candidates = self._index.resized(candidates)
        return (
            candidates & ~self._index.only(reservation.nodes) if reservation.nodes else candidates
        )

    def listed_on(self, resource: str, key: str) -> Sequence[int]:
        return self._accounts[resource].listed_on.get(key, ())

    def settling(self, needs: Mapping[str, Amounts], nodes: Mask) -> list[Awaited]:
        """The end of each fresh tentative reservation that competes for room on these nodes."""
        resources = {resource for amounts in needs.values() for resource in amounts}
        overdue = self._clock() - BURST_SECONDS
        return [
            Awaited(
                settled(key),
                each.decided_at + BURST_SECONDS,
                free_until=each.decided_at + FREE_WAIT,
            )
            for key, each in self.tentative.items()
            if each.decided_at > overdue
            and key not in needs
            and not resources.isdisjoint(each.amounts)
            and some(self.candidates_of(each) & nodes)
        ]

    def reported_fits(self, key: str, amounts: Amounts, position: int) -> bool:
        """Whether one node's own report leaves room for these amounts, or has them already."""
        accounts = ((self._accounts[resource], amount) for resource, amount in amounts.items())
        return all(
            amount <= account.free.values[position] or position in account.listed_on.get(key, ())
            for account, amount in accounts
        )

    def reserved_since(self, moment: float) -> Mask:
        """The nodes on which more was reserved against everyone after that moment."""
        return self._reserved_at.values > moment

    def _room(self, resource: str, needs: Mapping[str, Amounts], priority: int) -> Room:
        account = self._accounts[resource]
        reported = account.free.values
        wanted, wanted_everywhere = np.zeros(len(reported), np.int64), False
        left = reported - account.reserved.values
        tentative, expected = account.tentative.values, account.expected.values.copy()
        for key, amounts in needs.items():
            if amount := amounts.get(resource):
                wanted += amount
                wanted_everywhere |= key not in account.listed_on
                for position in account.listed_on.get(key, ()):
                    wanted[position] -= amount
            if own := self.reservations.get(key):
                outranks = own.priority is not None and own.priority >= priority
                for position in map(self._index.find, own.nodes):
                    left[position] += account.unreported.get((key, position), 0)
                    left[position] += outranks * own.amounts.get(resource, 0)
                if own.candidates is not None:
                    in_doubt = self.candidates_of(own) * own.amounts.get(resource, 0)
                    tentative = tentative - in_doubt
                    expected[own.likeliest] -= in_doubt[own.likeliest]
        for theirs, kept in account.by_priority.items():
            if theirs >= priority:
                left -= kept.values
        if account.shared:
            left, tentative = self._pooled(resource, needs, reported - left)
        return Room(wanted, reported, left, left - tentative, expected, wanted_everywhere)

    def _pooled(self, resource: str, own: Container[str], taken: Values) -> tuple[Values, Values]:
        """What one node of a common supply loses, they all do. A key counts once per supply."""
        account = self._accounts[resource]
        supply_of = account.supply_of.values
        supply_of = np.where(supply_of, supply_of, np.arange(len(supply_of)))
        reserved, tentative = np.zeros_like(taken), np.zeros_like(taken)
        np.add.at(reserved, supply_of, taken)
        for key, each in self.tentative.items():
            if key not in own and (amount := each.amounts.get(resource)):
                touched = self._index.nowhere()
                touched[supply_of[self.candidates_of(each)]] = True
                touched[supply_of[self._index.positions(each.nodes)]] = False
                tentative[touched] += amount
        return account.free.values - reserved[supply_of], tentative[supply_of]

    def _relist(self, resource: str, node: str, listed: frozenset[str]) -> None:
        account, position = self._accounts[resource], self._index.add(node)
        before = account.listed.pop(position, frozenset())
        if listed:
            account.listed[position] = listed
        for key in before ^ listed:
            elsewhere = tuple(at for at in account.listed_on.pop(key, ()) if at != position)
            if listed_on := (*elsewhere, position) if key in listed else elsewhere:
                account.listed_on[key] = listed_on
            each = self.reservations.get(key)
            if each and each.priority is None and node in each.nodes:
                amount = each.amounts.get(resource, 0)
                self._reserve(resource, key, position, -amount if key in listed else amount)

    def _count(
        self, key: str, reservation: Reservation, sign: int, change: dict[tuple[str, int], int]
    ) -> None:
        """Count its candidates at once, and add what its nodes lose to `change`."""
        positions = [self._index.add(node) for node in reservation.nodes]
        candidates = None if reservation.candidates is None else self.candidates_of(reservation)
        for resource, amount in reservation.amounts.items():
            account = self._accounts[resource]
            for position in positions:
                if reservation.priority is not None:
                    account.by_priority[reservation.priority].values[position] += sign * amount
                elif position not in account.listed_on.get(key, ()):
                    change[resource, position] += sign * amount
            if candidates is not None and amount:
                account.tentative.values[:] += candidates * (sign * amount)
                if some(candidates[reservation.likeliest : reservation.likeliest + 1]):
                    account.expected.values[reservation.likeliest] += sign * amount

    def _reserve(self, resource: str, key: str, position: int, amount: int) -> None:
        account = self._accounts[resource]
        account.reserved.values[position] += amount
        if remaining := account.unreported.pop((key, position), 0) + amount:
            account.unreported[key, position] = remaining
        if amount > 0:
            self._reserved_at.values[position] = self._clock()


def _terms(reservation: Reservation) -> tuple[tuple[str, ...], int | None]:
    return reservation.nodes, reservation.priority
