"""The room for a set of new volumes, which go to a node all together or not at all."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np

from extender.engine.nodes import Mask, Values
from extender.engine.scores import share_left
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume, PoolKind


class Capacity:
    def __init__(
        self,
        volumes: Sequence[NewVolume],
        priority: int,
        storage: Storage,
        within: Mask | None = None,
    ) -> None:
        """`within` is the nodes that their replicas are confined to, if any."""
        self.claims = [volume.claim for volume in volumes]
        self.rooms = storage.ledger.room({each.name: each.amounts for each in volumes}, priority)
        self.by_pool: dict[PoolKind, list[NewVolume]] = defaultdict(list)
        for volume in volumes:
            self.by_pool[volume.pool].append(volume)
        self.claims_by_pool = [(k, [each.claim for each in v]) for k, v in self.by_pool.items()]
        self.within_limit = {
            pool: storage.largest_volume[pool.resource].values >= max(each.size for each in members)
            for pool, members in self.by_pool.items()
        }

        masks = [storage.ready[k.resource].values & fit for k, fit in self.within_limit.items()]
        # Too few such nodes leave the driver to pick the rest from anywhere.
        if within is not None and np.count_nonzero(within) >= max(v.replicas for v in volumes):
            masks.append(within)
        self._suitable: Mask = reduce(operator.and_, masks)
        self.after_charges = self._all(
            room.fits(room.after_charges) for room in self.rooms.values()
        )
        self.after_holds = self._all(room.fits(room.after_holds) for room in self.rooms.values())

    @cached_property
    def by_status(self) -> Mask:
        """Where the driver, which sees only node status, may put a replica."""
        return self._all(room.fits(room.reported) for room in self.rooms.values())

    def scores(self) -> Values:
        """The mean over pools of the share of free space that would remain."""
        rooms = [self.rooms[pool.resource] for pool in self.by_pool]
        shares = [share_left(room.after_holds >> 20, room.wanted >> 20) for room in rooms]
        mean: Values = np.sum(shares, axis=0) // len(shares) if shares[1:] else shares[0]
        return mean

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return reduce(operator.and_, masks, self._suitable)
