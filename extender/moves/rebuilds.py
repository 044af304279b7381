"""Gives up a member's claims, so that its StatefulSet makes them again, empty, on the target."""

from functools import partial

from extender.kube.fields import Fields, Json
from extender.kube.resources import CLAIMS, PERSISTENT_VOLUMES
from extender.moves.api import Api, Stuck, annotation, is_deleting, uid_of
from extender.moves.evictions import Evictions
from extender.pods.cluster.claims import SELECTED_NODE
from extender.pods.volumes.move_records import Step, StepVolume

_POLICY = "persistentVolumeReclaimPolicy"


async def claims_are_intact(api: Api, step: Step) -> bool:
    claims = [(each, await api.get(CLAIMS, each.claim)) for each in step.volumes]
    return all(uid_of(raw) == each.claim_uid and not is_deleting(raw) for each, raw in claims)


async def rebuild(api: Api, step: Step) -> None:
    evictions, (pod,) = Evictions(api, step), step.pods
    for each in step.volumes:
        await api.update(PERSISTENT_VOLUMES, each.volume, lambda _: {"spec": {_POLICY: "Retain"}})
    for each in step.volumes:
        if uid_of(claim := await api.get(CLAIMS, each.claim)) != each.claim_uid or is_deleting(
            claim
        ):
            continue
        if (await api.get(PERSISTENT_VOLUMES, each.volume)).child("spec").text(_POLICY) != "Retain":
            raise Stuck(f"volume {each.volume} could not be set to Retain, so its claim was kept.")
        if not await evictions.others_ready(pod):
            raise Stuck(f"no member but {pod.pod} is Ready any more, so its claim was kept.")
        await api.delete(CLAIMS, each.claim, each.claim_uid)
    await evictions.stop()
    await api.wait(partial(_why_no_new_claims, api, step))


async def _why_no_new_claims(api: Api, step: Step) -> str:
    evictions, why = Evictions(api, step), ""
    for each in step.volumes:
        claim = await api.get(CLAIMS, each.claim)
        if uid_of(claim) == each.claim_uid:
            return f"claim {each.claim} is still being deleted"
        if claim:
            await api.update(CLAIMS, each.claim, partial(_sent_to_target, step, each))
            continue
        why = f"the StatefulSet has not made claim {each.claim} again"
        # It makes claims along with a pod, and this pod came while the old claim still existed.
        for pod in await evictions.users():
            if pod.waiting and not await api.get(CLAIMS, each.claim):
                await evictions.evict(pod.key, pod.uid)
    return why


def _sent_to_target(step: Step, volume: StepVolume, claim: Fields) -> Json | None:
    """The claim takes over the step's reservation, with no moment between the two."""
    settled = annotation(claim, SELECTED_NODE) or claim.child("spec").text("volumeName")
    if settled or uid_of(claim) == volume.claim_uid:
        return None
    return {"metadata": {"annotations": {SELECTED_NODE: step.target}}}
