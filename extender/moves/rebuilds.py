"""Gives up a member's claims, so that its StatefulSet makes them again, empty, on the target."""

from functools import partial

from extender.kube.fields import Fields, Json
from extender.kube.resources import CLAIMS, PERSISTENT_VOLUMES, PODS, STORAGE_CLASSES
from extender.moves import nodes
from extender.moves.api import Api, Stuck, annotation, is_deleting, uid_of
from extender.moves.evictions import Evictions
from extender.pods.cluster.claims import SELECTED_NODE, read_claim
from extender.pods.simulation.claim_filters import NO_PROVISIONER
from extender.pods.volumes.move_records import Step, StepVolume

_POLICY = "persistentVolumeReclaimPolicy"


async def claims_are_intact(api: Api, step: Step) -> bool:
    return all([await _is_intact(api, each) for each in step.volumes])


async def _is_intact(api: Api, volume: StepVolume) -> bool:
    claim = await api.get(CLAIMS, volume.claim)
    return uid_of(claim) == volume.claim_uid and not is_deleting(claim)


async def rebuild(api: Api, step: Step) -> None:
    intact = [each for each in step.volumes if await _is_intact(api, each)]
    if why := await _why_kept(api, step, intact):
        raise Stuck(f"{why}, so claim {intact[0].claim} was kept.")
    for each in step.volumes:
        await api.update(PERSISTENT_VOLUMES, each.volume, _retained)
    for each in intact:  # All of them first: a member cannot run on some of its volumes.
        if _retained(await api.get(PERSISTENT_VOLUMES, each.volume)):
            raise Stuck(f"volume {each.volume} could not be set to Retain, so its claim was kept.")
    for each in intact:
        await api.delete(CLAIMS, each.claim, each.claim_uid)
    await api.wait(partial(_why_pod_stays, api, step))
    await Evictions(api, step).stop()
    await api.wait(partial(_why_no_new_claims, api, step))


def _retained(volume: Fields) -> Json | None:
    """The patch that is still needed, if any."""
    return None if volume.child("spec").text(_POLICY) == "Retain" else {"spec": {_POLICY: "Retain"}}


async def _why_kept(api: Api, step: Step, intact: list[StepVolume]) -> str:
    """Why the claims that are left must not be deleted."""
    if not intact:
        return ""
    if not await Evictions(api, step).others_ready(step.pods[0]):
        return f"no member but {step.pods[0].pod} is healthy any more"
    if len(intact) == len(step.volumes):
        if step.command == "recover" and not await nodes.source_is_dead(api, step):
            return f"node {step.source} is Ready again"
        return await nodes.why_unfit(api, step)
    for each in step.volumes:
        claim = await api.get(CLAIMS, each.claim)
        is_new = claim and uid_of(claim) != each.claim_uid
        if is_new and claim.child("spec").text("volumeName") == each.volume:
            return f"someone has given volume {each.volume} back to claim {each.claim}"
    return ""


async def _why_pod_stays(api: Api, step: Step) -> str:
    """It runs on after its claims are deleted, and a run can be resumed much later."""
    evictions, (pod,) = Evictions(api, step), step.pods
    current = await api.get(PODS, pod.pod)
    if uid_of(current) != pod.uid or is_deleting(current):
        return ""
    if not await evictions.others_ready(pod):
        return f"no member but {pod.pod} is healthy any more, so it is not stopped"
    return await evictions.why_not_yet()


async def _why_no_new_claims(api: Api, step: Step) -> str:
    evictions, why = Evictions(api, step), ""
    for each in step.volumes:
        claim = await api.get(CLAIMS, each.claim)
        if uid_of(claim) == each.claim_uid:
            return f"claim {each.claim} is still being deleted"
        if claim:
            await _send_to_target(api, step, each, claim)
            continue
        why = f"the StatefulSet has not made claim {each.claim} again"
        # It makes claims along with a pod, and this pod came while the old claim still existed.
        for pod in await evictions.users():
            if pod.waiting and not await api.get(CLAIMS, each.claim):
                await evictions.evict(pod.key, pod.uid)
    return why


async def _send_to_target(api: Api, step: Step, volume: StepVolume, claim: Fields) -> None:
    """The claim takes over the step's reservation, with no moment between the two."""

    def change(current: Fields) -> Json | None:
        if _is_settled(current) or uid_of(current) != uid_of(claim):
            return None
        return {"metadata": {"annotations": {SELECTED_NODE: step.target}}}

    if _is_settled(claim):
        return
    if why := await nodes.why_unfit(api, step):
        raise Stuck(f"{why}. After --cancel, pod {step.pods[0].pod} may go to any node with room.")
    # kube-scheduler looks for no existing volume for a claim that names its node.
    name = read_claim(claim).storage_class
    storage_class = await api.get(STORAGE_CLASSES, name) if name else Fields({})
    if storage_class.text("provisioner") not in ("", NO_PROVISIONER):
        await api.update(CLAIMS, volume.claim, change)


def _is_settled(claim: Fields) -> bool:
    return bool(annotation(claim, SELECTED_NODE) or claim.child("spec").text("volumeName"))
