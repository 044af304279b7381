"""Says so when a volume fits only because nothing gives its pool a size."""

from collections.abc import Iterable, Iterator, Sequence

from extender.engine.messages import some_of
from extender.pods.simulation.placement import Judgement
from extender.pods.volumes.result import VolumeResult
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import PoolKind


def unchecked_for_new_volumes(
    judgement: Judgement, nodes: Sequence[str], storage: Storage
) -> Iterator[str]:
    results = (each for each in judgement.ours.results if isinstance(each, VolumeResult))
    kinds = dict.fromkeys(volume.pool for each in results for volume in each.demand.new)
    return unchecked_space(kinds, nodes, storage)


def unchecked_space(
    kinds: Iterable[PoolKind], nodes: Sequence[str], storage: Storage
) -> Iterator[str]:
    """A note for each kind of pool that has no size on some of these nodes."""
    for kind in kinds:
        pools = ((node, storage.pools_on(node).get(kind)) for node in nodes)
        if without := [node for node, pool in pools if pool and not pool.has_size]:
            yield (
                f"free space was not checked on {some_of(without)}, "
                f"where the {kind.label} pool has no size"
            )
