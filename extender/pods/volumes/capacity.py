"""The room for a set of new volumes, which go to a node all together or not at all."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
from propcache.api import cached_property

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
        self.headroom: dict[str, Values] = {}
        """By resource. A volume that has its node already may use it."""
        if storage.context.options.headroom:
            unplaced = (v for v in volumes if not (v.claim.selected_node or v.claim.volume_name))
            self.headroom = {
                v.pool.resource: storage.headroom[v.pool.resource].values for v in unplaced
            }
        self.after_charges = self._all(
            self._fits(k, r.after_charges) for k, r in self.rooms.items()
        )
        self.after_holds = self._all(self._fits(k, r.after_holds) for k, r in self.rooms.items())

    @cached_property
    def by_status(self) -> Mask:
        """Where the driver, which sees only node status, may put a replica."""
        return self._all(room.fits(room.reported) for room in self.rooms.values())

    @cached_property
    def scores(self) -> Values:
        """The mean over pools of what would stay free, as a share of the most that any node has.

        A hold counts again where it is likely to land, or a whole burst would have one best node.
        """
        rooms = [self.rooms[pool.resource] for pool in self.by_pool]
        shares = [share_left((r.after_holds - r.expected) >> 20, r.wanted >> 20) for r in rooms]
        mean: Values = np.sum(shares, axis=0) // len(shares) if shares[1:] else shares[0]
        return mean

    def _fits(self, resource: str, free: Values) -> Mask:
        kept = self.headroom.get(resource)
        return self.rooms[resource].fits(free if kept is None else free - kept)

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return reduce(operator.and_, masks, self._suitable)
