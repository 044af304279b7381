"""The moves and migrations that are under way.

How long they have lasted is left to Prometheus, whose history outlives a restart or a failover.
"""

from collections import Counter

from extender.pods.metrics import gauges
from extender.pods.metrics.gauges import Readings, named_or_other
from extender.pods.metrics.pacer import Pacer
from extender.pods.volumes.move_records import Step
from extender.pods.volumes.plugin import VolumePlugin


async def read_moves(volumes: VolumePlugin, pacer: Pacer) -> Readings:
    steps: dict[tuple[str, ...], Step] = {}
    async for batch in pacer.batches(list(volumes.moves.recorded.values())):
        for step in (step for volume in batch for step in volume.moves):
            # Each of a step's volumes has a copy, and the step has started if any says so.
            if step.started or step.identity not in steps:
                steps[step.identity] = step
    labels = named_or_other(Counter(step.source for step in steps.values()))
    counts: Counter[tuple[str, ...]] = Counter()
    for step in steps.values():
        # Both are there even at 0: to Prometheus, a series that ends has not changed.
        counts[step.command, labels[step.source], "started"] += step.started
        counts[step.command, labels[step.source], "planned"] += not step.started
    migrating = Counter(name for driver in volumes.drivers for name in driver.migrating())
    return {
        gauges.MOVE_STEPS: counts,
        gauges.MIGRATING: Counter((label,) for label in named_or_other(migrating).values()),
    }
