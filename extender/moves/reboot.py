"""Patch night: who is down while each node is away and its data stays, and in which order to go."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from extender.moves.drain import check_exist, leaving, warn_of_evictor
from extender.moves.planner import Planner


@dataclass(slots=True)
class Reboot:
    node: str
    moves: list[str] = field(default_factory=list)
    down: list[str] = field(default_factory=list)
    """The pods that can run nowhere else until the node is back."""
    obstacles: list[str] = field(default_factory=list)


async def plan_reboots(planner: Planner, nodes: Sequence[str]) -> list[Reboot]:
    """One node at a time. Those that cost least come first, so that a bad patch shows cheaply."""
    check_exist(planner, nodes)
    reboots = []
    for node in nodes:
        warn_of_evictor(planner, node)
        with planner.trial():
            reboots.append(await _reboot(planner, node))
    return sorted(reboots, key=lambda each: (bool(each.obstacles), len(each.down), each.node))


async def _reboot(planner: Planner, node: str) -> Reboot:
    reboot, pods = Reboot(node), [pod for pod in leaving(planner, node) if pod.live]
    for volume in planner.inventory.on(node):
        planner.driver.assume_detached(volume.handle, node)
        behind = [each for each in planner.driver.assume_synced(volume.handle) if each != node]
        if behind:
            name = volume.claim_key or volume.name
            reboot.obstacles.append(f"the mirror of {name} on {behind[0]} is still syncing")
    down = [pod for pod in pods if await planner.evict([pod]) or not pod.owner_kind]
    reboot.down = [pod.key for pod in down]
    reboot.moves = [pod.key for pod in pods if pod.key not in reboot.down]
    needed = Counter(budget for pod in down for budget in planner.survey.budgets_of(pod))
    # A pod that moves is down for a moment too, and can go before those that stay down.
    needed |= Counter({budget for pod in pods for budget in planner.survey.budgets_of(pod)})
    reboot.obstacles += sorted(
        f"PodDisruptionBudget {budget.key} allows {budget.allowed} down, and this takes {count}"
        for budget, count in needed.items()
        if count > budget.allowed
    )
    return reboot
