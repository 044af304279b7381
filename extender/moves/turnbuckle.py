"""Finds Turnbuckle's descheduler, which evicts for the same offers."""

from http import HTTPStatus

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import CONFIG_MAPS, DEPLOYMENTS, Resource
from extender.kube.store import key_of
from extender.moves.survey import list_all

CRON_JOBS = Resource("CronJob", "batch/v1", "cronjobs")
STRATEGY = "ConstraintPolicyEvaluation"
_MARKS = ("--mitigation-grace-period", "turnbuckle", "ciena")
"""The flag is in no other descheduler, and Turnbuckle's chart always sets it."""


async def find_descheduler(client: KubeClient) -> str:
    """Its kind and key, unless it is suspended or scaled to 0. Raises ApiError."""
    for resource in (CRON_JOBS, DEPLOYMENTS):
        for workload in await list_all(client, resource):
            spec, key = workload.child("spec"), key_of(workload.data)
            if resource is CRON_JOBS:
                runs, spec = not spec.flag("suspend"), spec.child("jobTemplate").child("spec")
            else:
                runs = spec.integer("replicas") > 0
            if runs and await _is_turnbuckles(client, key, spec.child("template").child("spec")):
                return f"{resource.kind} {key}"
    return ""


async def _is_turnbuckles(client: KubeClient, key: str, pod: Fields) -> bool:
    words = [key]
    for each in pod.children("containers"):
        words += [each.text("image"), *each.texts("command"), *each.texts("args")]
    text = " ".join(words)
    if "descheduler" not in text:
        return False
    if any(mark in text for mark in _MARKS):
        return True
    for name in filter(None, (v.child("configMap").text("name") for v in pod.children("volumes"))):
        try:
            found = await client.get(CONFIG_MAPS.path(f"{key.partition('/')[0]}/{name}"))
        except ApiError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
        else:
            if any(STRATEGY in each for each in Fields(found).text_map("data").values()):
                return True
    return False
