"""Plans of drain, recover and rebalance that have not been finished. No time limit ends them."""

import re
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator
from http import HTTPStatus

from extender.advice.inspection import Inspection
from extender.engine.messages import some_of
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.quantity import format_bytes
from extender.kube.resources import LEASES
from extender.moves import lock
from extender.pods.framework.findings import Finding
from extender.pods.volumes.move_records import Step

CLOCK_SLACK = 60
"""A command dates its Lease by the clock of the machine that it runs on."""


async def unfinished(inspection: Inspection) -> AsyncIterator[Finding]:
    """Only a warning, since an operator may mean to resume the plan."""
    plans: dict[tuple[str, ...], dict[tuple[str, ...], Step]] = defaultdict(dict)
    for volume in inspection.service.volumes.moves.recorded.values():
        for step in volume.moves:
            words = [step.command] if step.command == "rebalance" else [step.command, step.source]
            plans["extender", *words][step.identity] = step
    at_work = await _at_work(inspection.client) if plans else ""
    for command, steps in sorted(plans.items()):
        if command[1] in re.findall(r"\w+", at_work.partition("` on ")[0]):
            continue
        size = sum(each.size for step in steps.values() for each in step.volumes if each.resource)
        targets = some_of(sorted({step.target for step in steps.values()}))
        message = (
            f"`{shlex.join(command)}` has {len(steps)} unfinished step{'s' * (len(steps) > 1)}, "
            f"for which {f'up to {format_bytes(size)}' if size else 'room'} stays reserved on "
            f"{targets}. If it is no longer running, resume it with --execute, or cancel it"
        )
        if stopped := [each.pod for step in steps.values() if step.started for each in step.pods]:
            message += f". Until then, {some_of(stopped)} may be down"
        yield Finding(message, shlex.join([*command, "--cancel"]), "warning")


async def _at_work(client: KubeClient) -> str:
    """The command that holds the moves' Lease. Empty if none does, or if we may not see it."""
    try:
        lease = Fields(await client.get(LEASES.path(f"{lock.NAMESPACE}/{lock.NAME}")))
    except ApiError as error:
        if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return ""
    spec = lease.child("spec")
    renewed = await client.time() - spec.moment("renewTime") < lock.DURATION + CLOCK_SLACK
    return spec.text("holderIdentity") if renewed else ""
