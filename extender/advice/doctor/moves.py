"""Plans of drain, recover and rebalance that have not been finished. No time limit ends them."""

import shlex
from collections import defaultdict
from collections.abc import AsyncIterator

from extender.advice.inspection import Inspection
from extender.engine.messages import some_of
from extender.kube.quantity import format_bytes
from extender.pods.framework.findings import Finding
from extender.pods.volumes.move_records import Step


async def unfinished(inspection: Inspection) -> AsyncIterator[Finding]:
    """The records do not say whether a command is still at work on them, so this only warns."""
    plans: dict[tuple[str, ...], dict[tuple[str, ...], Step]] = defaultdict(dict)
    for volume in inspection.service.volumes.moves.recorded.values():
        for step in volume.moves:
            words = [step.command] if step.command == "rebalance" else [step.command, step.source]
            plans["extender", *words][step.identity] = step
    for command, steps in sorted(plans.items()):
        size = sum(each.size for step in steps.values() for each in step.volumes if each.resource)
        targets = some_of(sorted({step.target for step in steps.values()}))
        message = (
            f"`{shlex.join(command)}` has {len(steps)} unfinished step{'s' * (len(steps) > 1)}, "
            f"for which {f'up to {format_bytes(size)}' if size else 'room'} stays reserved on "
            f"{targets}. If it is no longer running, resume it with --execute, or cancel it"
        )
        yield Finding(message, shlex.join([*command, "--cancel"]), "warning")
