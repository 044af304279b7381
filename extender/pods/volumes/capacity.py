"""The room for a set of new volumes, which go to a node all together or not at all."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np

from extender.engine.nodes import Mask, Values, some
from extender.engine.scores import share_left
from extender.pods.cluster.claims import Claim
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
        self.claims: list[Claim] = []
        self.by_pool: dict[PoolKind, list[NewVolume]] = {}
        self.claims_by_pool: dict[PoolKind, list[Claim]] = {}
        self.within_limit: dict[PoolKind, Mask] = {}
        self.headroom: dict[str, Values] = {}
        """By resource. A volume that has its node already may use it."""
        self._score_weights = storage.score_weights
        needs = {}
        masks: list[Mask] = []
        for volume in volumes:
            pool, claim = volume.pool, volume.claim
            needs[volume.name] = volume.amounts
            self.claims.append(claim)
            self.by_pool.setdefault(pool, []).append(volume)
            self.claims_by_pool.setdefault(pool, []).append(claim)
            fits = storage.largest_volume[pool.resource].values >= volume.size
            earlier = self.within_limit.get(pool)
            self.within_limit[pool] = fits if earlier is None else fits & earlier
            masks += fits, storage.ready[pool.resource].values
            if storage.context.options.headroom and not (claim.selected_node or claim.volume_name):
                self.headroom[pool.resource] = storage.headroom[pool.resource].values
        # Too few such nodes leave the driver to pick the rest from anywhere.
        if within is not None and np.count_nonzero(within) >= max(v.replicas for v in volumes):
            masks.append(within)
        self._suitable: Mask = reduce(operator.and_, masks)

        self.rooms = storage.ledger.room(needs, priority)
        self.after_tentative = self._all(
            self._fits(k, r.after_tentative) for k, r in self.rooms.items()
        )

    @cached_property
    def after_assumed(self) -> Mask:
        return self._all(self._fits(k, room.after_assumed) for k, room in self.rooms.items())

    @cached_property
    def by_status(self) -> Mask:
        """Where the driver, which sees only node status, may put a replica."""
        return self._all(room.fits(room.reported) for room in self.rooms.values())

    @property
    def is_obstructed(self) -> bool:
        """Whether some node has room, and promises keep the volumes off one that reports enough."""
        lacking = self._suitable & ~self.after_tentative
        return some(lacking) and some(lacking & self.by_status) and some(self.after_assumed)

    @cached_property
    def scores(self) -> Values:
        """The mean over pools of what would stay free, as a share of the most that any node has.

        A hold counts again where it is likely to land, or a whole burst would have one best node.
        """
        rooms = [self.rooms[pool.resource] for pool in self.by_pool]
        shares = [share_left((r.after_tentative - r.expected) >> 20, r.wanted >> 20) for r in rooms]
        for at, pool in enumerate(self.by_pool):
            if (weights := self._score_weights.get(pool.resource)) is not None:
                shares[at] = (shares[at] * weights.values).astype(np.int64)
        mean: Values = np.sum(shares, axis=0) // len(shares) if shares[1:] else shares[0]
        return mean

    def _fits(self, resource: str, free: Values) -> Mask:
        kept = self.headroom.get(resource)
        return self.rooms[resource].fits(free if kept is None else free - kept)

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return reduce(operator.and_, masks, self._suitable)
