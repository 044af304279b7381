"""A pool's free slots. Unless stocks are separate, its classes are views of one host."""

from collections.abc import Callable
from functools import partial

import numpy as np

from extender.engine.ledger import Room, less_in_doubt, more_room
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import FilterKind, NodeFilter, Plugin, PluginResult, Refusal
from extender.machines.ironcore.backlog import BACKLOG_SHRANK
from extender.machines.ironcore.fleet import Fleet
from extender.machines.ironcore.kept_room import ROUNDING, KeptRoom, Shares
from extender.machines.ironcore.records import Machine


def _slots_within(shares: Shares, room: Room) -> Values:
    """How many slots of that class the shares take, or cut into."""
    slots: Values = np.ceil(np.minimum(shares, 1) * room.reported - ROUNDING).astype(np.int64)
    return slots


def _figures(room: Room, to_others: Values, at: int) -> str:
    total, own = room.reported[at], room.reported[at] - room.after_assumed[at]
    others = max(min(to_others[at], total - own), 0)
    return f"{own + others} of {total} slots taken" + f", {others} by other classes" * bool(others)


class Slots(Plugin[Machine]):
    def __init__(
        self, fleet: Fleet, suitable: Callable[[Machine], Mask], *, separate_stocks: bool
    ) -> None:
        self._fleet = fleet
        self._suitable = suitable
        self._separate_stocks = separate_stocks

    def assess(self, machine: Machine, offered: Mask) -> PluginResult:
        wanted = machine.machine_class
        needs = dict.fromkeys(() if self._separate_stocks else self._fleet.classes, 0)
        others = self._fleet.ledger.room({machine.uid: needs | {wanted: 1}}, priority=0)
        room = others.pop(wanted)
        charged, promised = np.zeros(len(offered)), np.zeros(len(offered))
        for name, other in others.items():
            if some(other.after_tentative != other.reported):
                size = self._size_of(name, other)
                charged += size * (other.reported - other.after_assumed)
                promised += size * (other.reported - other.after_tentative)

        to_others = _slots_within(charged, room)
        left = room.after_tentative - _slots_within(promised, room)
        free, spare = room.after_assumed > to_others, left > 0
        promised += (room.reported - room.after_tentative) / np.maximum(room.reported, 1)
        harmless = self._harmless(room, others, promised)
        result = PluginResult(ranking=left + harmless * (max(int(left.max()), 0) + 1))
        full = Refusal("capacity", f"no room for class {wanted}")
        held = Refusal("held", "the room is held for machines that are being placed")
        result.filters += [
            NodeFilter(free, full, figures=partial(_figures, room, to_others)),
            NodeFilter(spare, held, FilterKind.PROVISIONAL),
        ]
        result.depends_on.update(map(more_room, [wanted, *others]))
        if machine.waiting and others and some(free):
            kept = self._kept_room(machine, others | {wanted: room}, promised)
            result.filters.append(kept)
            if some(free & ~kept.passes):
                result.depends_on.add(BACKLOG_SHRANK)
                spare = spare & kept.passes
        if some(free & ~spare):
            result.depends_on.update(map(less_in_doubt, [wanted, *others]))
        return result

    def _kept_room(self, machine: Machine, rooms: dict[str, Room], taken: Shares) -> NodeFilter:
        fleet, capacities = self._fleet, {name: room.reported for name, room in rooms.items()}
        older = fleet.backlog.ahead_of(machine, being_placed=fleet.ledger.tentative)
        kept = KeptRoom(fleet.candidates, capacities, taken, self._suitable)
        return kept.filter_for(machine, older)

    def _size_of(self, name: str, room: Room) -> Shares:
        """Of one machine. Where its class is no longer offered, that of the largest that is."""
        capacities = room.reported.copy()
        for at in np.flatnonzero((capacities == 0) & (room.after_tentative < 0)):
            pool = self._fleet.pools.get(self._fleet.index.names[at])
            if pool and name not in pool.slots:
                capacities[at] = min(filter(None, pool.slots.values()), default=0)
        return 1 / np.maximum(capacities, 1)

    def _harmless(self, room: Room, others: dict[str, Room], taken: Shares) -> Mask:
        """Where it costs no waiting, larger class a slot. Else small machines block every pool."""
        harmless = np.ones(len(taken), np.bool_)
        after = taken + 1 / np.maximum(room.reported, 1)
        for name in self._fleet.backlog.classes.keys() & others.keys():
            other = others[name]
            unchanged = _slots_within(after, other) == _slots_within(taken, other)
            harmless &= unchanged | (other.reported >= room.reported)
        return harmless
