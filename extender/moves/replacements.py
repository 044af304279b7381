"""Whether a pod that violates its rules may be evicted, and where its replacement would go."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import numpy as np

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Blocked
from extender.kube.client import ApiError
from extender.kube.fields import Fields, Json
from extender.moves.api import is_deleting, uid_of
from extender.moves.evictions import REPLICA_SETS
from extender.moves.planner import STAYING, Planner
from extender.moves.survey import STATEFUL_SETS, list_all
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.pod import Pod, read_pod
from extender.pods.simulation.placement import Judgement

SYSTEM_CRITICAL = 2_000_000_000
PREFER_NO_EVICTION = "descheduler.alpha.kubernetes.io/prefer-no-eviction"
_WITH_TEMPLATES = {each.kind: each for each in (REPLICA_SETS, STATEFUL_SETS)}
_STAYING = STAYING | {"Job": "a Job's pod would lose its work, and may not be made again"}
_NOT_READY = CORDON.refusal("the node is not Ready")


@dataclass(frozen=True, slots=True)
class Destination:
    nodes: list[str] = field(default_factory=list)
    """Where the pod's volumes, kube-scheduler's filters and all its rules would hold."""
    causes: Sequence[Any] = ()
    """Why there is none, as `explain` gives them."""
    relapse: str = ""
    """A node that placement would accept, though the rule is violated there."""


class Replacements:
    def __init__(self, planner: Planner, explain: Callable[[Judgement], Sequence[Any]]) -> None:
        self._planner = planner
        self._simulation = planner.simulation
        self._explain = explain
        self._controllers: dict[tuple[str, str], dict[str, Fields]] = {}

    async def why_protected(self, pod: Pod, *, delete_emptydir_data: bool) -> str:
        """What rules its eviction out, wherever it would go."""
        manifest = await self._planner.survey.manifest(pod)
        if uid_of(manifest) != pod.uid or is_deleting(manifest):
            return "it is going already"
        if not pod.owner_kind:
            return "no controller would make it again"
        if pod.owner_kind in _STAYING:
            return _STAYING[pod.owner_kind]
        if pod.priority >= SYSTEM_CRITICAL:
            return "it has a system-critical priority"
        if manifest.child("metadata").child("annotations").has(PREFER_NO_EVICTION):
            return f"it has the annotation {PREFER_NO_EVICTION}"
        if any(each.has("hostPath") for each in manifest.child("spec").children("volumes")):
            return "its hostPath data would stay behind"
        if pod.owner_kind in _WITH_TEMPLATES:
            controller = await self._controller(pod)
            if not controller or is_deleting(controller):
                return f"its {pod.owner_kind} has gone, or cannot be read"
            if node := _template_spec(controller).text("nodeName"):
                return f"its template names the node {node}, so no scheduler would place it"
        return await self._planner.why_not_evicted(pod, delete_emptydir_data=delete_emptydir_data)

    async def destination(
        self, pod: Pod, bad_nodes: Collection[str], *, take_room: bool = False
    ) -> Destination:
        """The pod's own node is judged too, since nothing but the rules keeps a replacement off it.

        `bad_nodes` are those on which its violated rules are known not to hold.
        """
        planner, index = self._planner, self._simulation.context.index
        manifest = await planner.survey.manifest(pod)
        if uid_of(manifest) != pod.uid:
            return Destination()
        template = _template_spec(await self._controller(pod))
        with planner.trial() as trial:
            replacement = self._stop(pod, manifest)
            filters = [NodeFilter(~index.only(planner.closed), _NOT_READY)]
            filters += self._filters_of_template(manifest, template)
            judgement = await self._simulation.judge(replacement, filters)
            if not judgement.passes:
                return Destination(causes=self._explain(judgement))
            passed = {index.names[at] for at in np.flatnonzero(judgement.decision.passed)}
            bad = {node for node in passed if node in bad_nodes}
            if take_room and not bad:
                self._simulation.place(replacement, judgement)
                trial.keep = True
        return Destination(sorted(passed - bad), relapse=min(bad, default=""))

    def _stop(self, pod: Pod, manifest: Fields) -> Pod:
        """Returns it as it would come to be scheduled again."""
        inventory = self._planner.inventory
        for volume in filter(None, (inventory.by_claim.get(use.key) for use in pod.claims)):
            if [each.key for each in inventory.users([volume])] == [pod.key]:
                self._planner.driver.assume_detached(volume.handle, pod.node)
        replacement = _unscheduled(manifest, {})
        self._simulation.assume(replacement)
        if any(use.ephemeral for use in pod.claims):
            self._simulation.volumes.vacate("", [replacement])
        return replacement

    def _filters_of_template(self, manifest: Fields, template: Fields) -> list[NodeFilter]:
        """The template may have changed since, and admission may add to it. So both must fit."""
        if not template:
            return []
        changes = {key: value for key, value in template.data.items() if key != "tolerations"}
        try:
            pod = _unscheduled(manifest, changes)
            return list(self._simulation.model.filters(pod, NoWorkLimit()))
        except Blocked as blocked:
            return [NodeFilter(self._simulation.context.index.nowhere(), blocked.refusal)]

    async def _controller(self, pod: Pod) -> Fields:
        """Empty if it is of another kind, has gone, or may not be listed."""
        if not (resource := _WITH_TEMPLATES.get(pod.owner_kind)):
            return Fields({})
        listing = pod.owner_kind, pod.namespace
        if listing not in self._controllers:
            try:
                found = await list_all(self._simulation.context.client, resource, pod.namespace)
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                found = []
            self._controllers[listing] = {uid_of(each): each for each in found}
        return self._controllers[listing].get(pod.owner, Fields({}))


def _template_spec(controller: Fields) -> Fields:
    return controller.child("spec").child("template").child("spec")


def _unscheduled(manifest: Fields, changes: Json) -> Pod:
    spec = manifest.child("spec").data | changes | {"nodeName": ""}
    return read_pod(Fields({"metadata": manifest.child("metadata").data, "spec": spec}))
