"""Carries out a plan. Any write can be the last: the records say where the next run goes on."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial

from msgspec import structs

from extender.kube.resources import Resource
from extender.kube.store import key_of
from extender.moves import journal, nodes, rebuilds
from extender.moves.api import Api, Stuck, uid_of
from extender.moves.evictions import Evictions
from extender.moves.migrations import Migrations
from extender.moves.plan import Plan, describe
from extender.moves.rebuild_steps import way_back
from extender.pods.volumes.move_records import MOVES, Step

ATTACHMENTS = Resource("VolumeAttachment", "storage.k8s.io/v1", "volumeattachments")


class Executor:
    def __init__(
        self,
        api: Api,
        command: str,
        sources: Collection[str] | None,
        replan: Callable[[], Awaitable[Plan]],
        say: Callable[[str], None],
    ) -> None:
        """`sources` are the nodes to be emptied, if any. `replan` reads the cluster afresh."""
        self._api = api
        self._command = command
        self._nodes = sources
        self._replan = replan
        self._say = say
        self.done: list[Step] = []

    async def resume(self) -> bool:
        """Finish the step that an earlier run had started. Returns whether there was one."""
        started = [step for step in await self._recorded() if step.started]
        for step in started:
            if not await self._take_back(step):
                self._say(f"Resuming: {describe(step)}")
                await self._attempt(step)
        return bool(started)

    async def run(self, plan: Plan) -> None:
        for node in self._nodes or ():
            await journal.cordon(self._api, node)
        planned = {step.identity for step in plan.steps}
        for step in await self._recorded():
            if step.identity not in planned and not step.started:
                await journal.erase(self._api, step)
        for step in plan.steps:
            await journal.record(self._api, step)
        for number, printed in enumerate(plan.steps, 1):
            self._say(f"Step {number} of {len(plan.steps)}: {describe(printed)}")
            if not (checked := await self._when_ready(printed)):
                self._say("Skipped: it is no longer needed, or no longer possible.")
                await journal.erase(self._api, printed)
                continue
            step = await Evictions(self._api, checked).with_ready_members()
            step = structs.replace(step, started=True)
            await journal.record(self._api, step)
            await self._attempt(step)

    async def _attempt(self, step: Step) -> None:
        try:
            await self._carry_out(step)
        except Stuck:  # Not after a failed write, which may yet be applied.
            await self._take_back(step)
            raise

    async def cancel(self) -> tuple[list[Step], list[str]]:
        """Release the room, and put the nodes back as they were. What has moved stays moved.

        Returns the steps, and the nodes that were uncordoned.
        """
        steps = await self._recorded()
        for step in steps:
            if step.started and (why := await self._why_not_cancelled(step)):
                volumes = " ".join(each.volume for each in step.volumes)
                raise Stuck(
                    f"nothing was cancelled: {why}. Finish that step with --execute. If it can "
                    f"never finish, drop its record: kubectl annotate pv {volumes} {MOVES}-"
                )
        for step in steps:
            if step.started:
                await Migrations(self._api, step).unfence()
            await journal.erase(self._api, step)
        return steps, [n for n in self._nodes or () if await journal.restore_node(self._api, n)]

    async def _why_not_cancelled(self, step: Step) -> str:
        migrations = Migrations(self._api, step)
        if name := await migrations.active():
            return f"LocalVolumeMigrate {name} is running"
        if len(set(await migrations.on_target())) > 1:
            return f"a pod's volumes are split between {step.source} and {step.target}"
        if step.action == "rebuild" and not await rebuilds.claims_are_intact(self._api, step):
            users = await Evictions(self._api, step).users()
            if any(pod.uid == step.pods[0].uid for pod in users):
                return f"a claim of {step.pods[0].pod} has been deleted, and the pod not yet"
        return ""

    async def _recorded(self) -> list[Step]:
        return await journal.recorded(self._api, self._command, self._nodes)

    async def _when_ready(self, printed: Step) -> Step | None:
        """The step as a fresh plan has it, at a moment when nothing stands in its way."""
        while True:
            plan = await self._replan()
            if plan.obstacles:
                raise Stuck(f"the cluster has changed: {plan.obstacles[0]}.")
            step = next((each for each in plan.steps if each.identity == printed.identity), None)
            if not step and printed.action in ("migrate", "rebuild"):
                raise Stuck(f"the cluster has changed, so it is not safe to {describe(printed)}.")
            if not step:
                return None
            waits = self._api.waits
            await self._api.wait(partial(self._why_not_yet, step))
            if waits == self._api.waits:
                return step

    async def _why_not_yet(self, step: Step) -> str:
        why = await Migrations(self._api, step).why_not_yet()
        return why or await Evictions(self._api, step).why_not_yet()

    async def _take_back(self, step: Step) -> bool:
        """If a started step has done nothing yet, make it a reservation, to be checked anew.

        So too if it has only stopped pods, for a migration that can no longer be made.
        """
        migrations = Migrations(self._api, step)
        if step.action == "rebuild":
            untouched = await rebuilds.claims_are_intact(self._api, step)
        else:
            doomed = step.action == "migrate" and await migrations.why_impossible()
            untouched = (
                (bool(doomed) or await Evictions(self._api, step).are_untouched())
                and not await migrations.active()
                and not any(await migrations.on_target())
            )
        if untouched:
            await migrations.unfence()
            await journal.record(self._api, structs.replace(step, started=False))
        return untouched

    async def _carry_out(self, step: Step) -> None:
        """Each part can be repeated."""
        api = self._api
        evictions, migrations = Evictions(api, step), Migrations(api, step)
        if step.action == "rebuild":
            await rebuilds.rebuild(api, step)
            for each in step.volumes:
                self._say("\n".join(way_back(each.volume)))
        elif step.action == "make-room":
            for pod in step.pods:
                single = Evictions(api, structs.replace(step, pods=(pod,)))
                await api.wait(single.why_not_yet)
                await single.stop()
        elif step.action != "migrate":
            await evictions.stop()
        else:
            if await migrations.active() or await migrations.remain_on_source():
                if not await migrations.active():
                    await migrations.fence()
                await evictions.stop()
                await api.wait(partial(self._why_still_used, step))
                await migrations.run()
            await migrations.unfence()
        if await nodes.source_is_dead(api, step):
            await self._detach(step)
        await api.wait(partial(self._why_not_over, step))
        await journal.erase(api, step)
        self.done.append(step)

    async def _why_not_over(self, step: Step) -> str:
        why = await Evictions(self._api, step).why_not_back()
        trouble = why and step.volumes and await nodes.why_unfit(self._api, step)
        return f"{trouble}, and {why}" if trouble else why

    async def _why_still_used(self, step: Step) -> str:
        """A pod can slip onto the source before its scheduler has seen the fence."""
        evictions = Evictions(self._api, step)
        for pod in await evictions.users():
            if pod.node == step.source:
                planned = pod.live and any(pod.owner == each.owner for each in step.pods)
                why = await evictions.evict(pod.key, pod.uid) if planned else ""
                return why or f"pod {pod.key} uses the volume on {step.source}"
        return ""

    async def _detach(self, step: Step) -> None:
        """Kubernetes would wait six minutes for a dead kubelet to unmount them."""
        names = {each.volume for each in step.volumes}
        for attachment in await self._api.list(ATTACHMENTS) if names else ():
            spec = attachment.child("spec")
            volume = spec.child("source").text("persistentVolumeName")
            if volume in names and spec.text("nodeName") == step.source:
                await self._api.delete(ATTACHMENTS, key_of(attachment.data), uid_of(attachment))
