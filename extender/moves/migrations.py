"""Moves a step's volumes with LocalVolumeMigrate objects, one at a time.

The controller deletes that object both when it is done and when it is aborted, so the outcome is
read from the volumes. We never abort, since that undoes nothing, and never migrate a volume that an
abort has left with two replicas, since that can prune the only complete one.
"""

from functools import partial
from http import HTTPStatus

from extender.kube.client import ApiError
from extender.kube.fields import Fields, Json
from extender.kube.store import key_of
from extender.moves import nodes
from extender.moves.api import Api, Stuck, annotation
from extender.pods.drivers.hwameistor.records import (
    LOCAL_VOLUMES,
    MIGRATE_STATE,
    MIGRATIONS,
    READY,
    REPLICAS,
    STORAGE_NODES,
    LocalVolume,
    read_local_volume,
    read_replica,
)
from extender.pods.volumes.move_records import Step

STARTED = "migrateStarted"
_WAY_ON = (
    "The migration goes on by itself. Do not abort it unless one of its nodes is gone for good: "
    "that leaves a partly copied replica, which only the fix from `extender doctor` removes safely."
)


class Migrations:
    """For one step."""

    def __init__(self, api: Api, step: Step) -> None:
        self._api = api
        self._step = step
        self._batches: dict[str, list[str]] = {}
        for each in step.volumes if step.action == "migrate" else ():
            self._batches.setdefault(each.batch, []).append(each.handle)
        self._handles = [handle for batch in self._batches.values() for handle in batch]

    async def why_not_yet(self) -> str:
        """No pod is stopped only to wait in HwameiStor's queue, or for its mirror."""
        step = self._step
        if step.command == "recover" or step.action not in ("migrate", "fail-over"):
            return ""
        handles = {each.handle for each in step.volumes}
        for replica in map(read_replica, await self._api.list(REPLICAS)):
            if replica.volume in handles and not replica.attachable:
                return f"the replica of {replica.volume} on {replica.node} is not Ready and synced"
        if self._batches and (running := await self._running()):
            return f"LocalVolumeMigrate {key_of(running[0].data)} has not finished"
        for batch in self._batches.values():  # A missing permission shows while the pod still runs.
            await self._submit(batch, "?dryRun=All")
        return ""

    async def why_impossible(self) -> str:
        """Why a migration between the step's nodes could not finish now."""
        if why := await nodes.why_unfit(self._api, self._step):
            return why
        for name in (self._step.source, self._step.target):
            if (await self._api.get(STORAGE_NODES, name)).child("status").text("state") != READY:
                return f"LocalStorageNode {name} is not Ready"
        return ""

    async def _running(self) -> list[Fields]:
        listed, over = await self._api.list(MIGRATIONS), ("Completed", "Aborted")
        return [each for each in listed if each.child("status").text("state") not in over]

    async def fence(self) -> None:
        """Keep new pods off the volumes, with the annotation that the controller itself uses.

        It marks only one volume of a group, and only once it has a migration. By then the pod's
        replacement could be back on the source, writing to files that are being copied.
        """
        patch = {MIGRATE_STATE: STARTED}
        for handle in self._handles:
            await self._api.update(
                LOCAL_VOLUMES, handle, lambda _: {"metadata": {"annotations": patch}}
            )

    async def unfence(self) -> None:
        def change(raw: Fields) -> Json | None:
            if annotation(raw, MIGRATE_STATE) != STARTED:
                return None
            if read_local_volume(raw).has_unfinished_copy:
                return None
            return {"metadata": {"annotations": {MIGRATE_STATE: None}}}

        for handle in self._handles:
            await self._api.update(LOCAL_VOLUMES, handle, change)

    async def active(self) -> str:
        """The name of an unfinished migration of the step's volumes, whoever made it."""
        for each in await self._running() if self._batches else ():
            if each.child("spec").text("volumeName") in self._handles:
                return key_of(each.data)
        return ""

    async def on_target(self) -> list[bool]:
        """For each volume, whether it has a replica there, complete or not."""
        return [self._step.target in (await self._volume(h)).replica_nodes for h in self._handles]

    async def remain_on_source(self) -> bool:
        return any(
            [self._step.source in (await self._volume(h)).replica_nodes for h in self._handles]
        )

    async def run(self) -> None:
        """The volumes are fenced, and their pods have stopped."""
        for batch in self._batches.values():
            # In this order: a migration that ends between the two reads is not made again.
            exists = await self._api.get(MIGRATIONS, _name(batch))
            if not exists and not await self._has_moved(batch):
                await self._api.wait(self._why_not_created)
                await self._create(batch)
            await self._api.wait(partial(self._why_unfinished, batch), _WAY_ON)

    async def _why_not_created(self) -> str:
        if why := await self.why_impossible():
            # It could neither finish nor be undone, and would hold up every other migration.
            raise Stuck(f"{why}, so no migration to {self._step.target} was started.")
        if running := await self._running():
            return f"LocalVolumeMigrate {key_of(running[0].data)} has not finished"
        for handle in self._handles:
            if (await self._volume(handle)).published_node == self._step.source:
                return f"volume {handle} is still attached to {self._step.source}"
        return ""

    async def _create(self, batch: list[str]) -> None:
        source, target = self._step.source, self._step.target
        for handle in batch:
            volume = await self._volume(handle)
            homes = volume.replica_nodes
            if volume.has_unfinished_copy or target in homes or source not in homes:
                raise _left_unfinished(handle, volume)
        await self._submit(batch)

    async def _submit(self, batch: list[str], query: str = "") -> None:
        try:
            await self._api.create(MIGRATIONS.path() + query, self._manifest(batch))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    def _manifest(self, batch: list[str]) -> Json:
        # We have checked the pod's own rules, and the controller misreads some that it would apply.
        annotations = {"hwameistor.io/replica-affinity": "forbid"}
        return {
            "apiVersion": MIGRATIONS.api_version,
            "kind": MIGRATIONS.kind,
            "metadata": {"name": _name(batch), "annotations": annotations},
            "spec": {
                "volumeName": batch[0],
                "sourceNode": self._step.source,
                "targetNodesSuggested": [self._step.target],
                "migrateAllVols": True,
            },
        }

    async def _why_unfinished(self, batch: list[str]) -> str:
        if migration := await self._api.get(MIGRATIONS, _name(batch)):
            status = migration.child("status")
            said = ": ".join(filter(None, [status.text("state"), status.text("message")]))
            at = f"LocalVolumeMigrate {_name(batch)} is at {said or 'its start'}"
            trouble = await self.why_impossible()
            return f"{at}, and {trouble}" if trouble else at
        for handle in batch:
            if not await self._has_moved([handle]):
                raise _left_unfinished(handle, await self._volume(handle))
        return ""

    async def _has_moved(self, batch: list[str]) -> bool:
        homes = [(await self._volume(handle)).replica_nodes for handle in batch]
        return all(self._step.target in each and self._step.source not in each for each in homes)

    async def _volume(self, handle: str) -> LocalVolume:
        """One that has been deleted has no nodes."""
        return read_local_volume(await self._api.get(LOCAL_VOLUMES, handle))


def _name(batch: list[str]) -> str:
    return f"extender-{batch[0]}"


def _left_unfinished(handle: str, volume: LocalVolume) -> Stuck:
    return Stuck(
        f"the migration of volume {handle} was aborted or overtaken, and its replicas are on "
        f"{', '.join(volume.replica_nodes) or 'no node'}. Do not migrate it again, which can "
        "delete the only complete one. Apply the fix from `extender doctor`, then use --cancel."
    )
