"""What has become of a step's nodes since it was planned."""

from extender.kube.resources import NODES
from extender.moves.api import Api
from extender.moves.survey import is_ready
from extender.pods.volumes.move_records import Step


async def why_down(api: Api, name: str) -> str:
    if not (node := await api.get(NODES, name)):
        return f"node {name} has been deleted"
    return "" if is_ready(node) else f"node {name} is not Ready"


async def why_unfit(api: Api, step: Step) -> str:
    """Why its data or its pod should not be sent on their way now."""
    for name in (step.source, step.target) if step.action == "migrate" else (step.target,):
        if why := await why_down(api, name):
            return why
    cordoned = (await api.get(NODES, step.target)).child("spec").flag("unschedulable")
    return f"node {step.target} has been cordoned" if cordoned else ""


async def source_is_dead(api: Api, step: Step) -> bool:
    """Asked before each use of force, since a node that was declared gone can come back."""
    return step.command == "recover" and bool(await why_down(api, step.source))
