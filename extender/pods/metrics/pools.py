"""How full the pools are. The figures are those of `extender capacity`."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from extender.pods.metrics import gauges
from extender.pods.metrics.gauges import OTHERS, Readings
from extender.pods.metrics.pacer import Pacer
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.ties import outage_of
from extender.pods.volumes.usage import pool_bytes
from extender.pods.volumes.volume import READY, Pool, PoolKind

MOST_POOLS = 300
"""So many have series of their own. Each scrape spends some microseconds on each series."""
MOST_THIN_POOLS = 100


class _Row(NamedTuple):
    fullness: float
    node: str
    bytes_by_state: Mapping[str, int]


async def read_pools(storage: Storage, pacer: Pacer) -> Readings:
    # Both at one instant, or a volume that is made meanwhile would count twice or not at all.
    reports, reservations = list(storage.pools()), _reservations(storage)
    rows: dict[str, list[_Row]] = defaultdict(list)
    totals: Counter[tuple[str, ...]] = Counter()
    counts: Counter[tuple[str, ...]] = Counter()
    written: dict[tuple[str, ...], float] = {}
    async for batch in pacer.batches(await _distinct_pools(reports, pacer), 20):
        for nodes, kind, pool in batch:
            name = nodes[0] if len(nodes) == 1 else f"{min(nodes)} (shared)"
            sizes = (size for n in nodes for size in reservations.get((kind.resource, n), ()))
            is_up = any(not outage_of(node, storage.context) for node in nodes)
            ready = is_up and pool.state == READY
            row = _row(name, kind, pool, sizes, ready=ready)
            rows[kind.label].append(row)
            for state, size in row.bytes_by_state.items():
                totals[kind.label, state] += size
            state = "unavailable" if not ready else "ready" if pool.has_size else "unsized"
            counts[kind.label, state] += 1
            if pool.written_percent is not None and is_up:
                written[name, kind.label] = pool.written_percent / 100
    for label in rows:
        totals[label, "unavailable"] += 0
        counts.update({(label, state): 0 for state in ("ready", "unavailable", "unsized")})
    thin = heapq.nlargest(MOST_THIN_POOLS, written, key=written.__getitem__)
    return {
        gauges.POOL_BYTES: await _fullest(rows, totals, pacer),
        gauges.CLASS_BYTES: totals,
        gauges.CLASS_POOLS: counts,
        gauges.THIN_WRITTEN: {labels: written[labels] for labels in thin},
    }


def _reservations(storage: Storage) -> dict[tuple[str, str], list[int]]:
    """By resource and node: the sizes of those that the node does not report yet."""
    found = defaultdict(list)
    for resource in storage.sizes:
        for (_, at), size in storage.ledger.unreported(resource).items():
            found[resource, storage.index.names[at]].append(size)
    return found


async def _distinct_pools(
    reports: Sequence[tuple[str, PoolKind, Pool]], pacer: Pacer
) -> list[tuple[list[str], PoolKind, Pool]]:
    """Each pool once, with its nodes. The nodes that share a pool report the very same object."""
    found: dict[object, tuple[list[str], PoolKind, Pool]] = {}
    async for batch in pacer.batches(reports):
        for node, kind, pool in batch:
            identity = kind.resource, id(pool) if pool.nodes > 1 else node
            found.setdefault(identity, ([], kind, pool))[0].append(node)
    return list(found.values())


def _row(name: str, kind: PoolKind, pool: Pool, sizes: Iterable[int], *, ready: bool) -> _Row:
    used, reserved, free = pool_bytes(kind, pool, sizes)
    figures = {"used": used, "reserved": reserved}
    if not pool.has_size:
        return _Row(0, name, figures)
    figures |= {"free": free} if ready else {"free": 0, "unavailable": free}
    return _Row((used + reserved) / max(used + reserved + free, 1), name, figures)


async def _fullest(
    rows: Mapping[str, list[_Row]], totals: Counter[tuple[str, ...]], pacer: Pacer
) -> dict[tuple[str, ...], float]:
    """The classes take turns to name their fullest pool, so that a large one hides no small one."""
    ranked: list[list[tuple[str, _Row]]] = []
    for label in sorted(rows):
        await pacer.rest_if_due()
        fullest = heapq.nlargest(MOST_POOLS, rows[label], key=lambda row: row.fullness)
        ranked.append([(label, row) for row in fullest])
    in_turn: Iterator[tuple[str, _Row] | None] = itertools.chain(*itertools.zip_longest(*ranked))
    series: dict[tuple[str, ...], float] = {}
    rest, unnamed = totals.copy(), Counter({label: len(each) for label, each in rows.items()})
    for label, row in itertools.islice(filter(None, in_turn), MOST_POOLS):
        unnamed[label] -= 1
        for state, size in row.bytes_by_state.items():
            series[row.node, label, state] = size
            rest[label, state] -= size
    return series | {(OTHERS, *labels): size for labels, size in rest.items() if unnamed[labels[0]]}
