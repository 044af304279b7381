"""The room for a set of new volumes, which go to a node all together or not at all."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from extender.engine.nodes import Column, Mask, Scalar, Values, some
from extender.engine.scores import WHOLE, share_left
from extender.pods.cluster.claims import Claim
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, NewVolume, PoolKind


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
        self._storage = storage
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
        """Whether some node has room, and reservations take that of one that reports enough."""
        lacking = self._suitable & ~self.after_tentative
        return some(lacking) and some(lacking & self.by_status) and some(self.after_assumed)

    @cached_property
    def scores(self) -> Values:
        """The mean over pools of how empty each is, or with the setting `packing` how full."""
        share = self._fullness if self._storage.context.options.packing else self._emptiness
        shares = [share(pool.resource) for pool in self.by_pool]
        for at, pool in enumerate(self.by_pool):
            if (weights := self._storage.score_weights.get(pool.resource)) is not None:
                shares[at] = (shares[at] * weights.values).astype(np.int64)
        mean: Values = np.sum(shares, axis=0) // len(shares) if shares[1:] else shares[0]
        return mean

    def at_best(self, resource: str) -> Values:
        """The free bytes if every volume that may be counted twice is."""
        free, doubts = self.rooms[resource].after_assumed, self._storage.in_doubt.get(resource)
        return free + doubts.values if doubts else free

    def _emptiness(self, resource: str) -> Values:
        """What would stay free, as a share of the most that any node has.

        A tentative reservation counts again on its likeliest node, to spread a burst.
        """
        room = self.rooms[resource]
        free = room.after_tentative - room.expected
        if (unlimited := self._unlimited(resource)) is not None:
            # Rank these as if all had one size, which leaves each of them room.
            used = LARGEST_FIGURE - free
            like_the_best = free[~unlimited].max(initial=0) + used[unlimited].min()
            size = max(like_the_best, used[unlimited].max() + 2 * room.wanted.max())
            free = np.where(unlimited, np.minimum(size - used, LARGEST_FIGURE), free)
        return share_left(free >> 20, room.wanted >> 20)

    def _fullness(self, resource: str) -> Values:
        """The share of each pool that is taken, with each reservation on its likeliest node."""
        room = self.rooms[resource]
        free = room.after_assumed - room.expected
        sizes = self._per_node(self._storage.sizes[resource])
        used = sizes - free
        if (unlimited := self._unlimited(resource)) is not None:
            used = np.where(unlimited, LARGEST_FIGURE - free, used)
            sizes = np.where(unlimited, max(sizes.max(), used[unlimited].max()), sizes)
        shares: Values = (np.clip(used / np.maximum(sizes, 1), 0, 1) * WHOLE).astype(np.int64)
        return shares

    def _unlimited(self, resource: str) -> Mask | None:
        column = self._storage.unlimited.get(resource)
        return nodes if column and some(nodes := self._per_node(column)) else None

    def _per_node(self, column: Column[Scalar]) -> NDArray[Scalar]:
        """Scores are asked for later, when more nodes may be known."""
        return column.values[: len(self._suitable)]

    def _fits(self, resource: str, free: Values) -> Mask:
        kept = self.headroom.get(resource)
        return self.rooms[resource].fits(free if kept is None else free - kept)

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return reduce(operator.and_, masks, self._suitable)
