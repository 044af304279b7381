"""What each node has free, and what has been promised from it.

A thing that needs room has one key, and passes through up to three states:

- a *hold*, on every node where it may land;
- a *charge*, on the nodes where it does land;
- *listed* in a node's own report, whose figures then include it.

A key counts at most once per node. Its charge is kept while it is listed, and counts again if an
older report turns up. Every method is idempotent.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from extender.engine.budget import AT_ONCE, BRIEF, Awaited
from extender.engine.nodes import UNKNOWN, Column, Mask, NodeIndex, Positions, Values, some
from extender.engine.signals import Clock, Signals, Topic

Amounts = Mapping[str, int]
"""How much of each resource."""
_Nominated = dict[tuple[str, int], Amounts]
"""By key and position."""


def more_room(resource: str) -> Topic:
    """Some node has more of the resource after charges and nominations."""
    return ("room", resource)


def fewer_holds(resource: str) -> Topic:
    """Less of the resource is in doubt: a hold ended, or a report caught up with a charge."""
    return ("holds", resource)


def hold_settled(key: str) -> Topic:
    return ("hold", key)


@dataclass(frozen=True, slots=True)
class Supply:
    free: int
    listed: frozenset[str] = frozenset()
    """The keys that `free` already accounts for."""


class HoldKind(enum.Enum):
    """What a hold waits for."""

    CHOSEN = enum.auto()
    """One of its nodes is chosen."""
    NOMINATED = enum.auto()
    """One of its nodes is nominated for a preemption."""
    PEERS_CHOSEN = enum.auto()
    """Several of its nodes are chosen."""
    PREPARED = enum.auto()
    """Its workload comes back, to the nodes that were picked for it."""
    CONFIRMED = enum.auto()
    """One of its nodes is chosen, and it then lands on them all."""


_SLOW_KINDS = (HoldKind.PEERS_CHOSEN, HoldKind.PREPARED)
"""They take too long to wait for."""


class Hold(Struct, frozen=True):
    amounts: Amounts
    nodes: Mask
    owners: frozenset[str]
    """The workloads that may still act on it. Several can share one key."""
    expires: float
    kind: HoldKind = HoldKind.CHOSEN
    since: float = -math.inf
    likeliest: int = UNKNOWN
    """The position at which it is expected to land, if any stands out."""


class Room(Struct, frozen=True):
    """One resource on every node, as one workload sees it: its own promises are left out."""

    wanted: Values
    reported: Values
    after_charges: Values
    """And after nominations."""
    after_holds: Values
    expected: Values
    """The holds again, each only on its likeliest node."""
    wanted_everywhere: bool
    """False if some node may list all of it already."""

    def fits(self, free: Values) -> Mask:
        fits: Mask = self.wanted <= free
        return fits if self.wanted_everywhere else fits | (self.wanted == 0)


@dataclass(frozen=True, slots=True)
class Promise:
    key: str
    amount: int
    positions: Sequence[int] | NDArray[np.intp]
    firm: bool
    """A charge or a nomination, and not a hold."""
    nominated: bool = False


class _Charge(Struct, frozen=True):
    amounts: Amounts
    positions: tuple[int, ...]


class _Nomination(Struct, frozen=True):
    needs: Mapping[str, Amounts]
    position: int
    priority: int


class _Account:
    def __init__(self, index: NodeIndex) -> None:
        self.free = Column(index, np.int64)
        self.charged = Column(index, np.int64)
        self.unreported: dict[tuple[str, int], int] = {}
        """The parts of `charged`, by key and position."""
        self.held = Column(index, np.int64)
        self.expected = Column(index, np.int64)
        self.listed: dict[int, frozenset[str]] = {}
        self.listed_on: dict[str, tuple[int, ...]] = {}
        self.sites = Column(index, np.intp)
        """For the nodes that draw on one supply: the position of the first. Else 0."""
        self.shared = False

    def all_sites(self) -> Positions:
        sites = self.sites.values
        return np.where(sites, sites, np.arange(len(sites)))

    def unlisted(self, key: str, positions: Iterable[int]) -> list[int]:
        listed_on = self.listed_on.get(key, ())
        return [position for position in positions if position not in listed_on]


class Ledger:
    def __init__(self, index: NodeIndex, signals: Signals, clock: Clock) -> None:
        self._index = index
        self._signals = signals
        self._clock = clock
        self._accounts: dict[str, _Account] = defaultdict(lambda: _Account(index))
        self._reported: dict[str, set[str]] = defaultdict(set)
        """The resources of each reporter."""
        self._holds: dict[str, Hold] = {}
        self._charges: dict[str, _Charge] = {}
        self._nominations: dict[str, _Nomination] = {}
        self._charged_at = Column(index, np.float64)

    @property
    def holds(self) -> Mapping[str, Hold]:
        return self._holds

    def report(self, node: str, supplies: Mapping[str, Supply], reporter: str = "") -> None:
        """Replace what that reporter says of a node. A resource left out is one that it lacks."""
        position = self._index.add(node)
        self._reported[reporter].update(supplies)
        for resource in self._reported[reporter]:
            account = self._accounts[resource]
            supply = supplies.get(resource, Supply(0))
            free, charged = account.free.values, account.charged.values
            was_free, was_charged = free[position], charged[position]
            free[position] = supply.free
            self._relist(resource, position, supply.listed)
            if free[position] - charged[position] > was_free - was_charged:
                self._signals.emit(more_room(resource))
            if free[position] != was_free or charged[position] != was_charged:
                self._signals.emit(fewer_holds(resource))

    def report_common(self, resource: str, positions: Positions, free: int) -> None:
        """One supply that these nodes draw on together, and that lists nothing."""
        account = self._accounts[resource]
        site = positions[0] if len(positions) > 1 else 0
        regrouped = some(account.sites.values[positions] != site)
        was_free = account.free.values[positions]
        account.sites.values[positions], account.free.values[positions] = site, free
        account.shared |= len(positions) > 1
        if regrouped or some(was_free < free):
            self._signals.emit(more_room(resource))
        if regrouped or some(was_free != free):
            self._signals.emit(fewer_holds(resource))

    def charge(self, key: str, amounts: Amounts, nodes: Iterable[str]) -> None:
        positions = tuple(sorted({self._index.add(node) for node in nodes}))
        self._replace_charge(key, _Charge(amounts, positions))

    def discharge(self, key: str) -> None:
        self._replace_charge(key, None)

    def hold(self, key: str, hold: Hold) -> None:
        self.release(key)
        self._holds[key] = hold
        self._count_hold(key, hold, +1)

    def release(self, key: str) -> None:
        if hold := self._holds.pop(key, None):
            self._count_hold(key, hold, -1)
            self._signals.emit(hold_settled(key))
            for resource in hold.amounts:
                self._signals.emit(fewer_holds(resource))

    def expire(self) -> dict[str, Hold]:
        """Release the holds whose time is up, and return them."""
        now = self._clock()
        expired = {key: hold for key, hold in self._holds.items() if hold.expires <= now}
        for key in expired:
            self.release(key)
        return expired

    def nominate(self, owner: str, needs: Mapping[str, Amounts], node: str, priority: int) -> None:
        """Keep room on one node against workloads of equal or lower priority."""
        self.withdraw(owner)
        if needs:
            self._nominations[owner] = _Nomination(needs, self._index.add(node), priority)

    def withdraw(self, owner: str) -> None:
        if nomination := self._nominations.pop(owner, None):
            for amounts in nomination.needs.values():
                for resource in amounts:
                    self._signals.emit(more_room(resource))

    def room(self, needs: Mapping[str, Amounts], priority: int) -> dict[str, Room]:
        """The room in each resource that a workload needs, given its amounts by key."""
        nominated = self._nominated(priority)
        rooms = {}
        for amounts in needs.values():
            for resource in amounts:
                if resource not in rooms:
                    rooms[resource] = self._room(resource, needs, nominated)
        return rooms

    def promises(
        self, resource: str, needs: Mapping[str, Amounts], priority: int
    ) -> Iterator[Promise]:
        """What `room` deducts, one by one: for a resource that comes in indivisible pieces."""
        nominated = {k: each.get(resource, 0) for k, each in self._nominated(priority).items()}
        for (key, at), amount in (self._accounts[resource].unreported | nominated).items():
            if amount and key not in needs:
                yield Promise(key, amount, [at], firm=True, nominated=(key, at) in nominated)
        for key, hold in self._holds.items():
            if resource in hold.amounts and key not in needs:
                positions = np.flatnonzero(self._held_nodes(key, hold))
                yield Promise(key, hold.amounts[resource], positions, firm=False)

    def charges_on(self, node: str, resource: str) -> dict[str, int]:
        """Those that the node's supply has not reported yet."""
        at, account = self._index.add(node), self._accounts[resource]
        sites, site = account.sites.values, account.sites.values[at]
        charges = account.unreported.items()
        return {
            key: size for (key, on), size in charges if on == at or (site and sites[on] == site)
        }

    def listed_on(self, resource: str, key: str) -> Sequence[int]:
        return self._accounts[resource].listed_on.get(key, ())

    def settling(self, needs: Mapping[str, Amounts], nodes: Mask) -> list[Awaited]:
        """The end of each recent hold that competes with these needs on one of these nodes."""
        resources = {resource for amounts in needs.values() for resource in amounts}
        overdue = self._clock() - AT_ONCE
        return [
            Awaited(hold_settled(key), hold.since + AT_ONCE, free_until=hold.since + BRIEF)
            for key, hold in self._holds.items()
            if hold.since > overdue
            and hold.kind not in _SLOW_KINDS
            and key not in needs
            and not resources.isdisjoint(hold.amounts)
            and (self._held_nodes(key, hold) & nodes[: len(hold.nodes)]).any()
        ]

    def reported_fits(self, key: str, amounts: Amounts, position: int) -> bool:
        """Whether one node's own report leaves room for these amounts, or has them already."""
        accounts = ((self._accounts[resource], amount) for resource, amount in amounts.items())
        return all(
            amount <= account.free.values[position] or position in account.listed_on.get(key, ())
            for account, amount in accounts
        )

    def charged_since(self, moment: float) -> Mask:
        """The nodes that took a new charge after that moment."""
        return self._charged_at.values > moment

    def _room(self, resource: str, needs: Mapping[str, Amounts], nominated: _Nominated) -> Room:
        account = self._accounts[resource]
        reported = account.free.values
        wanted = np.zeros(len(reported), np.int64)
        wanted_everywhere = False
        firm = reported - account.charged.values
        held, expected = account.held.values, account.expected.values.copy()
        for key, amounts in needs.items():
            if amount := amounts.get(resource):
                wanted += amount
                wanted_everywhere |= key not in account.listed_on
                for position in account.listed_on.get(key, ()):
                    wanted[position] -= amount
            if charge := self._charges.get(key):
                firm[account.unlisted(key, charge.positions)] += charge.amounts.get(resource, 0)
            if hold := self._holds.get(key):
                nodes, held = self._held_nodes(key, hold), held.copy()
                held[: len(nodes)] -= nodes * hold.amounts.get(resource, 0)
                expected[hold.likeliest] -= nodes[hold.likeliest] * hold.amounts.get(resource, 0)
        for (key, position), amounts in nominated.items():
            if key not in needs:
                firm[position] -= amounts.get(resource, 0)
        if account.shared:
            firm, held = self._pooled(resource, needs, reported - firm)
        return Room(wanted, reported, firm, firm - held, expected, wanted_everywhere)

    def _pooled(self, resource: str, own: Container[str], taken: Values) -> tuple[Values, Values]:
        """What one node of a common supply loses, they all do. A hold counts once per supply."""
        account = self._accounts[resource]
        sites = account.all_sites()
        charged, held = np.zeros_like(taken), np.zeros_like(taken)
        np.add.at(charged, sites, taken)
        for key, hold in self._holds.items():
            if key not in own and (amount := hold.amounts.get(resource)):
                touched = np.zeros(len(sites), np.bool_)
                touched[sites[: len(hold.nodes)][hold.nodes]] = True
                if charge := self._charges.get(key):
                    touched[sites[list(charge.positions)]] = False
                held[touched] += amount
        return account.free.values - charged[sites], held[sites]

    def _nominated(self, priority: int) -> _Nominated:
        nominated = {}
        for nomination in self._nominations.values():
            if nomination.priority < priority:
                continue
            at = nomination.position
            for key, amounts in nomination.needs.items():
                hold = self._holds.get(key)
                if key not in self._charges and not (hold and some(hold.nodes[at : at + 1])):
                    nominated[key, at] = amounts
        return nominated

    def _relist(self, resource: str, position: int, listed: frozenset[str]) -> None:
        account = self._accounts[resource]
        before = account.listed.pop(position, frozenset())
        if listed:
            account.listed[position] = listed
        for key in before ^ listed:
            elsewhere = tuple(at for at in account.listed_on.pop(key, ()) if at != position)
            if listed_on := (*elsewhere, position) if key in listed else elsewhere:
                account.listed_on[key] = listed_on
            charge = self._charges.get(key)
            if charge and position in charge.positions:
                amount = charge.amounts.get(resource, 0)
                self._add_charged(resource, key, position, -amount if key in listed else amount)

    def _replace_charge(self, key: str, new: _Charge | None) -> None:
        old = self._charges.get(key)
        if new == old:
            return
        if hold := self._holds.get(key):
            self._count_hold(key, hold, -1)
        if new:
            self._charges[key] = new
        else:
            del self._charges[key]
        if hold:
            self._count_hold(key, hold, +1)

        change: dict[tuple[str, int], int] = defaultdict(int)
        for charge, sign in ((old, -1), (new, +1)):
            if not charge:
                continue
            for resource, amount in charge.amounts.items():
                for position in self._accounts[resource].unlisted(key, charge.positions):
                    change[resource, position] += sign * amount
        for (resource, position), amount in change.items():
            self._add_charged(resource, key, position, amount)
            if amount < 0:
                self._signals.emit(more_room(resource))

    def _add_charged(self, resource: str, key: str, position: int, amount: int) -> None:
        account = self._accounts[resource]
        account.charged.values[position] += amount
        if remaining := account.unreported.pop((key, position), 0) + amount:
            account.unreported[key, position] = remaining
        if amount > 0:
            self._charged_at.values[position] = self._clock()

    def _held_nodes(self, key: str, hold: Hold) -> Mask:
        charge = self._charges.get(key)
        if not charge:
            return hold.nodes
        nodes = hold.nodes.copy()
        nodes[[position for position in charge.positions if position < len(nodes)]] = False
        return nodes

    def _count_hold(self, key: str, hold: Hold, sign: int) -> None:
        nodes = self._held_nodes(key, hold)
        ones = nodes.astype(np.int64)
        for resource, amount in hold.amounts.items():
            account = self._accounts[resource]
            held = account.held.values[: len(nodes)]
            held += ones * (sign * amount)
            if nodes[hold.likeliest]:
                account.expected.values[hold.likeliest] += sign * amount
