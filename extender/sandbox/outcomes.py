"""What became of pods, read back from the API server."""

from collections.abc import Collection
from dataclasses import dataclass

from extender.sandbox.api import Api, Json
from extender.sandbox.process import until


@dataclass(frozen=True, slots=True)
class Outcome:
    node: str = ""
    refusal: str = ""
    """The PodScheduled message of an unschedulable pod."""
    error: str = ""
    """The same of a pod that kube-scheduler will try again by itself."""


def outcome_of(pod: Json) -> Outcome:
    if node := pod["spec"].get("nodeName"):
        return Outcome(node=node)
    for condition in pod["status"].get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            return Outcome(refusal=condition["message"])
        if condition.get("reason") == "SchedulerError":
            return Outcome(error=condition["message"])
    return Outcome()


async def outcomes(api: Api) -> dict[str, Outcome]:
    return {pod["metadata"]["name"]: outcome_of(pod) for pod in await api.items("Pod")}


async def decided(api: Api, names: Collection[str], timeout: float = 60) -> dict[str, Outcome]:
    """Waits until each pod is bound or refused by the extender.

    kube-scheduler's own refusals don't count: it makes them while its caches catch up.
    """

    async def all_decided() -> dict[str, Outcome] | None:
        current = await outcomes(api)
        found = {name: current[name] for name in names}
        done = all(each.node or "node(s) refused" in each.refusal for each in found.values())
        return found if done else None

    return await until(all_decided, f"a decision on pods {', '.join(list(names)[:10])}", timeout)


async def placed(api: Api, name: str, timeout: float = 60) -> str:
    """Waits until the pod is bound, and returns its node."""

    async def node() -> str:
        return outcome_of(await api.get("Pod", name)).node

    return await until(node, f"pod {name} to be bound", timeout)
