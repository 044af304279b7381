"""Extended resources that a DeviceClass serves, and that no node lists as allocatable."""

import re
from collections import Counter
from collections.abc import Iterable

from extender.advice.release.dry_run import DryRun
from extender.advice.simulation import Simulation
from extender.kube.fields import Fields

_API = "/apis/resource.k8s.io/v1"
_IMPLICIT = "deviceclass.resource.kubernetes.io/"
_BY_DRIVER = re.compile(r"""\s*device\.driver\s*==\s*["']([^"']+)["']\s*""")


async def count_devices(resources: Iterable[str], simulation: Simulation, server: DryRun) -> None:
    """Make each node's free devices allocatable, under the name by which pods request them."""
    if not (wanted := {name for name in resources if "/" in name}):
        return
    classes = await server.items(_API, "", "deviceclasses")
    serving = {}
    for each in sorted(classes, key=lambda c: c.child("metadata").moment("creationTimestamp")):
        serving[_IMPLICIT + each.child("metadata").text("name")] = each
        serving[each.child("spec").text("extendedResourceName")] = each
    if not (wanted := wanted & serving.keys()):
        return
    slices = [each.child("spec") for each in await server.items(_API, "", "resourceslices")]
    taken = {
        (result.text("driver"), result.text("pool"), result.text("device"))
        for claim in await server.items(_API, "", "resourceclaims")
        for result in claim.child("status").child("allocation").child("devices").children("results")
    }
    model = simulation.model
    for resource in sorted(wanted):
        selectors = serving[resource].child("spec").children("selectors")
        expressions = [each.child("cel").text("expression") for each in selectors]
        parts = [_BY_DRIVER.fullmatch(p) for each in expressions for p in each.split("&&")]
        drivers = {part[1] for part in parts if part}
        own = [each for each in slices if drivers <= {each.text("driver")}]
        if not all(parts) or not all(each.text("nodeName") for each in own):
            server.cannot_judge(f"which devices serve {resource}: all of its driver's were counted")
        listed, free = model.nodes.allocatable(resource), model.free(resource)
        for node, count in _free_devices(own, taken).items():
            at = model.nodes.index.find(node)
            if simulation.context.nodes.get(node) and not listed[at]:
                # The pods that hold its other devices are counted against it by their requests.
                model.nodes.pretend_allocatable(node, resource, count - int(free[at]))


def _free_devices(slices: list[Fields], taken: set[tuple[str, str, str]]) -> Counter[str]:
    return Counter(
        each.text("nodeName")
        for each in slices
        for device in each.children("devices")
        if (each.text("driver"), each.child("pool").text("name"), device.text("name")) not in taken
    )
