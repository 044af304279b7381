"""How HwameiStor picks a new group's nodes, and then a volume's. It sees only node status."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from extender.sandbox.api import Api
from extender.sandbox.background import selected_node
from extender.sandbox.candidates import acceptable_nodes
from extender.sandbox.pools import Pool
from extender.sandbox.volume_requests import Refused, Request

Reports = Mapping[str, Mapping[str, Pool]]


def as_empty(reports: Reports) -> Reports:
    """What a member sees that does not hold the storage controller's Lease."""
    return {
        node: {name: replace(pool, volumes={}, thin_volumes={}) for name, pool in pools.items()}
        for node, pools in reports.items()
    }


def _with_room(reports: Reports, request: Request) -> list[str]:
    """The emptiest first."""
    pools = {node: each.get(request.pool_class, Pool(0)) for node, each in reports.items()}
    fitting = (node for node in sorted(pools) if pools[node].fits(request.size, request.thin))
    return sorted(fitting, key=lambda node: -pools[node].free)


async def _admitted(api: Api, request: Request, nodes: Sequence[str]) -> list[str]:
    if request.replicas == 1:
        return list(nodes)
    metadata = request.claim["metadata"]
    claim = await api.get("PersistentVolumeClaim", metadata["name"], metadata["namespace"])
    acceptable = await acceptable_nodes(api, claim)
    return [node for node in nodes if node in acceptable]


async def group_nodes(
    api: Api, reports: Reports, own: Request, of_pod: Sequence[Request]
) -> list[str]:
    """Only the annotations of the pod's first claim count. Raises Refused."""
    if not of_pod:
        raise Refused("the pod has no claim with a class")
    selected = selected_node(own.claim)
    roomy = [_with_room(reports, each) for each in of_pod]
    common = set(roomy[0]).intersection(*roomy)
    nodes = await _admitted(api, of_pod[0], [node for node in roomy[0] if node in common])
    if selected not in nodes or len(nodes) < own.replicas:
        raise Refused(f"the candidates are {nodes}")
    return [selected, *(node for node in nodes if node != selected)][: own.replicas]


async def replica_nodes(api: Api, reports: Reports, own: Request, group: list[str]) -> list[str]:
    """Raises Refused."""
    nodes = group
    if len(group) != own.replicas:
        roomy = _with_room(reports, own)
        if not set(group) <= set(roomy):
            raise Refused("a node of the group has no room")
        nodes = [*group, *(node for node in roomy if node not in group)]
    nodes = await _admitted(api, own, nodes)
    if len(nodes) < own.replicas:
        raise Refused(f"only {nodes} are admitted")
    return nodes[: own.replicas]
