"""New volumes go where there is room."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce

import numpy as np

from extender.engine.ledger import Room, fewer_holds, more_room
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import Condition
from extender.engine.scores import share_left
from extender.engine.signals import Topic
from extender.kube.quantity import format_bytes
from extender.pods.storage import pools
from extender.pods.storage.reasons import not_yet, refusal
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import NewVolume


def _space_figures(room: Room, at: int) -> str:
    promised = int(room.reported[at] - room.after_charges[at])
    wanted, free = int(room.wanted[at]), max(int(room.after_charges[at]), 0)
    figures = f"needs {format_bytes(wanted)}, {format_bytes(free)} free"
    return f"{figures} after {format_bytes(promised)} promised" if promised else figures


class Capacity:
    """The room for a set of new volumes, which go to a node all together or not at all."""

    def __init__(
        self,
        volumes: Sequence[NewVolume],
        priority: int,
        state: StorageState,
        group: Mask | None = None,
    ) -> None:
        """`group` is the nodes that they inherit, if they join a LocalVolumeGroup."""
        self._state = state
        self._claims = [volume.claim for volume in volumes]
        self._rooms = state.ledger.room({each.name: each.amounts for each in volumes}, priority)
        self._by_pool: dict[tuple[str, bool], list[NewVolume]] = defaultdict(list)
        for volume in volumes:
            self._by_pool[volume.pool, volume.thin].append(volume)

        self._suitable = state.ready.values.copy()
        # A group with too few nodes leaves the controller to pick the rest from anywhere.
        if group is not None and np.count_nonzero(group) >= max(v.replicas for v in volumes):
            self._suitable &= group
        for (pool, _), members in self._by_pool.items():
            self._suitable &= self._within_limit(pool, members)
        self.fits = self._all(room.fits(room.after_charges) for room in self._rooms.values())
        self._unheld = self._all(room.fits(room.after_holds) for room in self._rooms.values())

    @cached_property
    def candidates(self) -> Mask:
        """Where the storage controller, which sees only node status, may put a replica."""
        return self._all(room.fits(room.reported) for room in self._rooms.values())

    def conditions(self) -> Iterator[Condition]:
        why = "the LocalStorageNode is not Ready"
        yield Condition(self._state.ready.values, refusal("node", self._claims, why))
        for (pool, thin), members in self._by_pool.items():
            yield from self._pool_conditions(pool, thin, members)
        why = "the room is held for other claims that are being placed"
        yield Condition(self._unheld, not_yet("held", self._claims, why), provisional=True)

    def enough_nodes(self, volume: NewVolume) -> Condition:
        enough = np.count_nonzero(self.fits) >= volume.replicas
        why = f"it needs {volume.replicas} replicas, and too few Ready nodes have room for one"
        return Condition(
            self._everywhere(enough),
            refusal("replica-count", volume.claim, why),
            figures=lambda _: (
                f"needs {volume.replicas} nodes, {np.count_nonzero(self.fits)} with room"
            ),
        )

    def peers_are_safe(self, volume: NewVolume, accepted: Mask, since: float) -> Condition:
        """The controller would overfill a candidate whose room we have promised away.

        A charge from before `since` is stuck, and must not stop every replicated claim.
        """
        stuck = ~self.fits & ~self._state.ledger.charged_since(since)
        exposed = self.candidates & accepted & ~self._unheld & ~stuck
        why = "a replica could be put where the room is held for other claims"
        return Condition(
            self._everywhere(not exposed.any()), not_yet("held", volume.claim, why), True
        )

    def topics(self) -> Iterator[Topic]:
        yield from map(more_room, self._rooms)
        # Holds come and go all the time, so only pods that they obstruct hear of them.
        if some(self.fits) and some(self.candidates & ~self._unheld):
            yield from map(fewer_holds, self._rooms)

    def scores(self) -> Values:
        """The mean over pools of the share of free space that would remain."""
        rooms = [self._rooms[pools.space_of(*pool)] for pool in self._by_pool]
        shares = [share_left(room.after_holds >> 20, room.wanted >> 20) for room in rooms]
        mean: Values = np.sum(shares, axis=0) // len(shares) if shares[1:] else shares[0]
        return mean

    def _everywhere(self, passes: bool | np.bool_) -> Mask:
        return np.full(len(self._state.index), passes)

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return reduce(operator.and_, masks, self._suitable)

    def _within_limit(self, pool: str, members: Sequence[NewVolume]) -> Mask:
        largest = max(pools.rounded(volume.claim.size) for volume in members)
        return self._state.largest_volume[pool].values >= largest

    def _pool_conditions(
        self, pool: str, thin: bool, members: Sequence[NewVolume]
    ) -> Iterator[Condition]:
        claims = [volume.claim for volume in members]
        name = f"{pools.pool_class(pool)} pool"
        present = self._state.largest_volume[pool].values > 0
        yield Condition(present, refusal("pool", claims, f"no {name}"))

        space_name = f"{pools.pool_class(pool)} thin pool" if thin else name
        if thin:
            why = f"no {space_name} with a size and a readable overProvisionRatio"
            yield Condition(self._state.has_thin_pool[pool].values, refusal("pool", claims, why))

        resource = pools.space_of(pool, thin)
        space = self._rooms[resource]
        total = format_bytes(sum(volume.amounts[resource] for volume in members))
        why = f"not enough free space in the {space_name} for {total}"
        if scratch := sum(volume.scratch for volume in members):
            why += f", of which {format_bytes(scratch)} is needed only while cloning"
        yield Condition(
            space.fits(space.after_charges),
            refusal("capacity", claims, why),
            figures=partial(_space_figures, space),
        )

        slots = self._rooms[pools.slots_of(pool)]
        why = f"the {name} has reached its volume count limit"
        yield Condition(slots.fits(slots.after_charges), refusal("volume-count", claims, why))

        why = f"larger than the {name}'s limit for one volume"
        yield Condition(self._within_limit(pool, members), refusal("size", claims, why))
