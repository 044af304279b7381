"""Stops pods through the Eviction API, one member of a workload at a time."""

from http import HTTPStatus

from msgspec import structs

from extender.kube.client import ApiError
from extender.kube.fields import Fields, Json
from extender.kube.resources import CLAIMS, PODS, Resource
from extender.kube.store import key_of
from extender.moves import nodes
from extender.moves.api import Api, is_deleting, uid_of
from extender.moves.survey import STATEFUL_SETS, is_ready
from extender.pods.cluster.pod import Pod, controller_of, read_pod
from extender.pods.volumes.move_records import Step, StepPod

REPLICA_SETS = Resource("ReplicaSet", "apps/v1", "replicasets")
_SEVERAL_BUDGETS = "more than one PodDisruptionBudget"


class Evictions:
    """For one step."""

    def __init__(self, api: Api, step: Step) -> None:
        self._api = api
        self._step = step
        self._dead_node = step.source if step.command == "recover" else None

    async def why_not_yet(self) -> str:
        """What must change before the step's pods may stop."""
        for each in self._step.pods:
            pod = await self._api.get(PODS, each.pod)
            if uid_of(pod) != each.uid:
                continue
            if self._is_up(pod):  # Stopping a pod that is down costs its workload nothing.
                members = await self._members(each)
                up, wanted = sum(map(self._is_up, members)), await self._replicas(each)
                if up < (wanted := len(members) if wanted is None else wanted):
                    return f"only {up} of the {wanted} members of {each.pod}'s workload are Ready"
            if why := await self.evict(each.pod, each.uid, dry_run=True):
                return why
        return ""

    async def with_ready_members(self) -> Step:
        """The step, with how many members of each workload must be Ready after it."""
        pods = []
        for each in self._step.pods:
            members = await self._members(each)
            stopped = {other.uid for other in self._step.pods}
            # A member that was crashing before need not be Ready afterwards, unless it is rebuilt.
            must_start = self._dead_node or self._step.action == "rebuild"
            count = sum(
                self._is_up(pod) or (uid_of(pod) in stopped and bool(must_start or not _node(pod)))
                for pod in members
            )
            pods.append(structs.replace(each, ready_members=count))
        return structs.replace(self._step, pods=tuple(pods))

    async def others_ready(self, pod: StepPod) -> int:
        """How many other members can be trusted with the data."""
        others = [each for each in await self._members(pod) if key_of(each.data) != pod.pod]
        return sum([self._is_up(each) and await self._will_last(each) for each in others])

    async def _will_last(self, pod: Fields) -> bool:
        """A pod stays Ready for a while after its node has died, or its claim has been deleted."""
        claims = [await self._api.get(CLAIMS, use.key) for use in read_pod(pod).claims]
        intact = all(claim and not is_deleting(claim) for claim in claims)
        return intact and not await nodes.why_down(self._api, _node(pod))

    async def are_untouched(self) -> bool:
        pods = [(each, await self._api.get(PODS, each.pod)) for each in self._step.pods]
        return all(uid_of(pod) == each.uid and not is_deleting(pod) for each, pod in pods)

    async def stop(self) -> None:
        """Returns when the step's pods have left the source. One that has no node is left alone."""

        async def obstacle() -> str:
            for each in self._step.pods:
                pod = await self._api.get(PODS, each.pod)
                if uid_of(pod) == each.uid and _node(pod):
                    if is_deleting(pod) and not await nodes.source_is_dead(self._api, self._step):
                        return f"pod {each.pod} is still stopping"
                    why = await self.evict(each.pod, each.uid)
                    return why or f"pod {each.pod} is still stopping"
            return ""

        await self._api.wait(obstacle)

    async def evict(self, key: str, uid: str, *, dry_run: bool = False) -> str:
        """Returns why not, if a budget forbids it for now."""
        namespace, _, name = key.partition("/")
        options: Json = {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []}
        force = await nodes.source_is_dead(self._api, self._step)
        if force:  # No kubelet will confirm that it has stopped.
            options["gracePeriodSeconds"] = 0
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": options,
        }
        try:
            await self._api.create(f"{PODS.path(key)}/eviction", eviction)
        except ApiError as error:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS or _SEVERAL_BUDGETS in str(error):
                if not force or is_ready(await self._api.get(PODS, key)):
                    return f"pod {key} may not be evicted yet: {error}"
                # The node's death has used the budget up, and waiting would not restore it.
                if not dry_run:
                    await self._api.delete(PODS, key, uid, gracePeriodSeconds=0)
            elif error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
        return ""

    async def users(self) -> list[Pod]:
        """The pods that use the step's claims now."""
        claims = {each.claim for each in self._step.volumes}
        namespaces = sorted({key.partition("/")[0] for key in claims})
        pods = [read_pod(raw) for each in namespaces for raw in await self._api.list(PODS, each)]
        return [p for p in pods if not p.finished and any(use.key in claims for use in p.claims)]

    async def why_not_back(self) -> str:
        if self._step.pods and (waiting := [pod for pod in await self.users() if pod.waiting]):
            key = waiting[0].key
            return f"pod {key} has no node yet; `extender explain` says why"
        for each in self._step.pods:
            members, replicas = await self._members(each), await self._replicas(each)
            # Another member may be down by now, and need a later step to come back.
            successors = (
                p for p in members if key_of(p.data) == each.pod and uid_of(p) != each.uid
            )
            if any(is_ready(pod) and not is_deleting(pod) for pod in successors):
                continue
            if replicas is None and await self._has_completed(each):
                continue
            wanted = each.ready_members if replicas is None else min(each.ready_members, replicas)
            if sum(map(self._is_up, members)) < wanted:
                return f"the replacement of pod {each.pod} is not Ready"
        return ""

    async def _has_completed(self, pod: StepPod) -> bool:
        """Whether its controller runs pods to their end, as a Job does, and one has got there."""
        return any(
            controller_of(each.child("metadata")) == pod.owner and _phase(each) == "Succeeded"
            for each in await self._api.list(PODS, pod.pod.partition("/")[0])
        )

    def _is_up(self, pod: Fields) -> bool:
        return is_ready(pod) and not is_deleting(pod) and _node(pod) != self._dead_node

    async def _members(self, pod: StepPod) -> list[Fields]:
        listed = await self._api.list(PODS, pod.pod.partition("/")[0])
        return [
            each
            for each in listed
            if pod.owner
            and controller_of(each.child("metadata")) == pod.owner
            and _phase(each) not in ("Succeeded", "Failed")
        ]

    async def _replicas(self, pod: StepPod) -> int | None:
        """None for a controller of another kind."""
        for resource in (STATEFUL_SETS, REPLICA_SETS):
            for owner in await self._api.list(resource, pod.pod.partition("/")[0]):
                if uid_of(owner) == pod.owner:
                    return owner.child("spec").integer("replicas")
        return None


def _node(pod: Fields) -> str:
    return pod.child("spec").text("nodeName")


def _phase(pod: Fields) -> str:
    return pod.child("status").text("phase")
