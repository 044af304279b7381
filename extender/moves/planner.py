"""The one planner. Each step is tried on a simulation, and takes its room from the next."""

from collections.abc import Collection, Sequence

from extender.engine.nodes import Mask
from extender.moves.draft import (
    STAYING,
    Command,
    Draft,
    Refused,
    other_scheduler,
    pod_volumes,
    step_volume,
)
from extender.moves.inventory import Unit
from extender.moves.migration_steps import MigrationSteps
from extender.moves.plan import PodResult
from extender.moves.rebuild_steps import RebuildSteps
from extender.pods.cluster.pod import Pod

__all__ = ["STAYING", "Command", "Planner", "Refused", "pod_volumes", "step_volume"]


class Planner(Draft):
    """Each method that plans a step adds it to `plan`, or changes nothing and says why not."""

    async def evict(self, pods: Sequence[Pod], unit: Unit | None = None) -> Refused | None:
        """Send pods elsewhere and leave the data: to a mirror, if they have volumes here."""
        source, target = unit.node if unit else pods[0].node, ""
        if unit and (strays := [pod for pod in pods if not self.is_ours(pod)]):
            return Refused(other_scheduler(strays[0]))
        with self.trial() as trial:
            for pod in self.stop(pods, unit):
                together = [self.only_on(target)] if target else []
                judgement = await self.simulation.judge(pod, [self.away_from(source), *together])
                if not judgement.passes:
                    return Refused(causes=self.explain(judgement))
                target = self.simulation.place(pod, judgement)
                self.plan.pods[pod.key] = PodResult(pod.key, "moves", target)
            volumes = [step_volume(each) for each in unit.volumes] if unit else []
            self.add_step("fail-over" if unit else "evict", source, target, pods, volumes)
            trial.keep = True
        return None

    async def migrate(self, unit: Unit, among: Mask | None = None) -> Refused | None:
        """Copy the unit's volumes to one node on which all of its pods can run."""
        return await MigrationSteps(self).plan(unit, among)

    async def rebuild(self, unit: Unit, named: Collection[str]) -> Refused | None:
        """Give up the volumes that are only here, so that their member starts empty elsewhere."""
        return await RebuildSteps(self).plan(unit, named)

    async def could_be_rebuilt(self, unit: Unit) -> bool:
        """Whether the operator's consent, and a node with room, are all that it would take."""
        lost = [each for each in unit.volumes if not self.has_mirror(each, unit.node)]
        named = {each.claim_key for each in lost}
        return bool(lost) and not await RebuildSteps(self).why_not_rebuilt(unit, lost, named)

    def why_immovable(self, unit: Unit) -> str:
        return MigrationSteps(self).why_immovable(unit)

    async def why_not_evicted(self, pod: Pod, *, delete_emptydir_data: bool = False) -> str:
        if not pod.owner_kind:
            return "no controller would make it again, so delete the pod yourself"
        budgets = self.survey.budgets_of(pod) if pod.node else []
        if budgets[1:]:
            return "the Eviction API refuses a pod that has several PodDisruptionBudgets"
        if budgets and budgets[0].never_allows:
            return f"PodDisruptionBudget {budgets[0].key} never lets a pod stop"
        volumes = (await self.survey.manifest(pod)).child("spec").children("volumes")
        if pod.node and not delete_emptydir_data and any(v.has("emptyDir") for v in volumes):
            return "its emptyDir data would be lost, which takes --delete-emptydir-data"
        return ""
