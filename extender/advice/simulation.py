"""The simulation that the commands run: it reads the cluster once, and says what it leaves out."""

from http import HTTPStatus

from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.advice.reading import read_for_pod
from extender.engine.nodes import Candidates
from extender.kube.client import ApiError
from extender.pods.framework.findings import list_if_any
from extender.pods.simulation.placement import FILTER_RULES, PodSimulation

UNCHECKED = (
    "Not checked: preemption, other waiting pods, quotas, LimitRange defaults, admission webhooks, "
    "RuntimeClasses, devices, attach limits, and free space in storage that has no known pool."
)


class Simulation(PodSimulation):
    def __init__(self, inspection: Inspection) -> None:
        super().__init__(inspection.service)
        self.inspection = inspection
        self.notes = [UNSEEN_HOLDS, UNCHECKED]
        rules = [*self.service.pipeline.rules.values(), *FILTER_RULES]
        self.advice = {rule.name: (rule.waits_for, rule.remedy) for rule in rules}

    async def fill(self, only_for: str = "") -> None:
        """Given a pod's key, it reads only what is needed to judge that pod."""
        if only_for:
            for others in await read_for_pod(self.inspection, only_for):
                self.model.assign(others, others.node)
        else:
            await self.inspection.fill()
        try:
            namespaces = await list_if_any(self.inspection.client, "/api/v1/namespaces", "items")
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            namespaces = []
            self.notes.append("Not checked: namespaces' labels, which you may not list.")
        self.model.namespaces.labels = {
            metadata.text("name"): metadata.text_map("labels")
            for metadata in (each.child("metadata") for each in namespaces)
        }
        for store in (self.context.pods, self.context.nodes):
            if unreadable := len(store.unreadable):
                what = f"{unreadable} unreadable {store.resource.plural}"
                self.notes.append(f"Not counted: {what}, which doctor lists.")
        placed = (pod for pod in self.context.pods if pod.node and not pod.finished)
        if partly := [pod for pod in placed if pod.spec.problem]:
            count = f"{len(partly)} pod{'s' * (len(partly) != 1)}"
            example = f"{partly[0].key}, where {partly[0].spec.problem}"
            self.notes.append(f"Counted only in part: {count}, such as {example}.")

    def all_nodes(self) -> Candidates:
        return Candidates(
            self.context.index, sorted(name for name, _ in self.context.nodes.items())
        )
