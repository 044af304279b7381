"""Plans the step that gives up a member's data, and decides whether that is allowed."""

from collections.abc import Collection, Sequence

from msgspec import structs

from extender.engine.nodes import some
from extender.kube.fields import Fields
from extender.moves.draft import Draft, Refused, pod_volumes, step_volume
from extender.moves.inventory import Unit, Volume
from extender.moves.plan import PodResult
from extender.pods.cluster.claims import Claim, read_claim
from extender.pods.cluster.pod import REBUILD, Pod


class RebuildSteps:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._inventory = draft.inventory
        self._simulation = draft.simulation
        self._storage = draft.storage
        self._survey = draft.survey

    async def plan(self, unit: Unit, named: Collection[str]) -> Refused | None:
        lost = [each for each in unit.volumes if not self._draft.has_mirror(each, unit.node)]
        if not lost:
            return Refused("it is not rebuilt, since its volumes have mirrors")
        if why := await self.why_not_rebuilt(unit, lost, named):
            return Refused(why)
        reserved = self._draft.reserved_target(unit)
        with self._draft.trial() as trial:
            (pod,) = self._draft.stop(unit.pods, unit)
            claims = [self._assume_new_claim(each) for each in lost]
            filters = [self._draft.away_from(unit.node), self._draft.uncordoned()]
            judgement = await self._simulation.judge(pod, filters)
            if not judgement.passes:
                return Refused(causes=self._draft.explain(judgement))
            new = [self._draft.new_volume(each) for each in claims]
            if some(judgement.decision.passed & self._draft.context.index.only([reserved])):
                self._simulation.assign(pod, target := reserved, judgement)
            else:
                target = self._simulation.place(pod, judgement)
            for each in lost:
                self._draft.set_result(
                    each, unit.node, "given-up", target, notes=way_back(each.name)
                )
            self._draft.plan.pods[pod.key] = PodResult(
                pod.key, "rebuilds", target, pod_volumes(pod, lost)
            )
            volumes = list(map(step_volume, lost, new))
            self._draft.add_step("rebuild", unit.node, target, unit.pods, volumes)
            trial.keep = True
        return None

    async def why_not_rebuilt(
        self, unit: Unit, lost: Sequence[Volume], named: Collection[str]
    ) -> str:
        for volume in lost:
            if why := self._why_not_given_up(volume, unit.node, named):
                return why
        if len(unit.pods) != 1 or unit.pods[0].owner_kind != "StatefulSet":
            return "it cannot be rebuilt: its volumes here are not those of one StatefulSet member"
        (pod,) = unit.pods
        for other in self._draft.context.pods:
            if other.owner == pod.owner and other.key != pod.key and await self._keeps_data(other):
                return ""
        return "it cannot be rebuilt: no other member is healthy, so the data would be lost"

    def _why_not_given_up(self, volume: Volume, node: str, named: Collection[str]) -> str:
        key, member = volume.claim_key, self._survey.member_of(volume.claim_key)
        # A migration appends its replica, so the first is the one that it copies from.
        if (original := self._inventory.nodes_of(volume)[0]) != node:
            return (
                f"claim {key} is not given up: its data is on {original}, and {node} has only the "
                "copy of a migration that did not finish; run doctor"
            )
        if not member or [pod.key for pod in self._inventory.users([volume])] != [member.key]:
            return f"claim {key} cannot be rebuilt: that takes a StatefulSet's pod as sole user"
        if not member.is_wanted:
            return f"claim {key} cannot be rebuilt: its StatefulSet no longer wants that member"
        if not member.may_be_rebuilt and key not in named:
            return (
                f'to rebuild it empty, annotate its pod template with {REBUILD}: "true", '
                f"or pass --rebuild {key}"
            )
        for pod in self._inventory.mentioning([volume]):
            if pod.key != member.key and pod.node:
                return f"claim {key} cannot be deleted until the finished pod {pod.key} has been"
        return ""

    async def _keeps_data(self, pod: Pod) -> bool:
        """Not if it is being scaled away, or if one of its own claims has been deleted."""
        member = self._survey.as_member(pod)
        claims = [self._storage.claims.get(use.key) for use in pod.claims]
        intact = all(claim and not claim.terminating for claim in claims)
        return bool(member and member.is_wanted and intact and await self._draft.is_healthy(pod))

    def _assume_new_claim(self, volume: Volume) -> Claim:
        """As the StatefulSet would make it, which may differ from the one that it has now."""
        assert volume.claim
        template, (namespace, name) = (
            self._survey.claim_template(volume.claim_key),
            volume.claim_key.split("/"),
        )
        identity = {"namespace": namespace, "name": name, "uid": f"next-{volume.claim.uid}"}
        metadata = template.child("metadata").data | identity
        claim = read_claim(Fields({"metadata": metadata, "spec": template.child("spec").data}))
        if claim.declared_class is None and not claim.storage_class:
            defaults = [(c.default_since, n) for n, c in self._storage.classes.items()]
            since, newest = max(defaults, default=("", ""))
            claim = structs.replace(claim, storage_class=newest if since else "")
        self._storage.claims.pretend(claim.key, claim)
        return claim


def way_back(volume: str) -> list[str]:
    patch = f"kubectl patch pv {volume} -p"
    return [
        f"Volume {volume} is kept. To get it back, free it with "
        f"""{patch} '{{"spec":{{"claimRef":null}}}}' and make a claim with that volumeName.""",
        f"""To delete it: {patch} '{{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}'""",
    ]
