"""What a pod requests of its node, counted as kube-scheduler counts it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity

Amounts = Mapping[str, int]
"""By resource name. CPU is in thousandths."""

LARGEST_AMOUNT = 2**50
"""A larger amount is read as this, so that sums and percentages fit in 64 bits."""
SCORED = {"cpu": "cpu, as scored", "memory": "memory, as scored"}
"""Names for the requests that the least-allocated score uses. No real resource can have them."""
_SCORED_IF_UNSET = {"cpu": 100, "memory": 200 * 2**20}
_ANY_ADDRESS = "0.0.0.0"


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str

    def clashes_with(self, other: "HostPort") -> bool:
        overlap = self.address == other.address or _ANY_ADDRESS in (self.address, other.address)
        return overlap and (self.number, self.protocol) == (other.number, other.protocol)


def read_amounts(amounts: Fields) -> Counter[str]:
    """Also accepts bare numbers, which a manifest may have."""
    read: Counter[str] = Counter()
    for name, value in amounts.data.items():
        text = str(value) if type(value) in (int, float) else amounts.text(name) or "0"
        read[name] = min(max(parse_quantity(text, 1000 if name == "cpu" else 1), 0), LARGEST_AMOUNT)
    return read


def read_requests(spec: Fields, status: Fields) -> tuple[Amounts, Amounts]:
    """The pod's requests; and its CPU and memory as scored, where an unset request is not zero."""
    scored = _total(spec, status, _SCORED_IF_UNSET)
    return (
        {**_total(spec, status, {}), "pods": 1},
        {alias: scored.get(name, 0) for name, alias in SCORED.items()},
    )


def read_host_ports(spec: Fields) -> Iterator[HostPort]:
    sidecars = filter(_is_sidecar, spec.children("initContainers"))
    for container in (*sidecars, *spec.children("containers")):
        for port in container.children("ports"):
            own = port.integer("containerPort") if spec.flag("hostNetwork") else 0
            if number := port.integer("hostPort") or own:
                protocol, address = port.text("protocol"), port.text("hostIP")
                yield HostPort(number, protocol or "TCP", address or _ANY_ADDRESS)


def _is_sidecar(container: Fields) -> bool:
    return container.text("restartPolicy") == "Always"


def _total(spec: Fields, status: Fields, if_unset: Amounts) -> Amounts:
    listed = (*status.children("containerStatuses"), *status.children("initContainerStatuses"))
    statuses = {each.text("name"): each for each in listed}
    infeasible = any(
        (each.text("type"), each.text("reason")) == ("PodResizePending", "Infeasible")
        for each in status.children("conditions")
    )

    def of(container: Fields) -> Counter[str]:
        amounts = _asked(container)
        # During an in-place resize it has the larger size, unless the kubelet refused the new one.
        if (actual := statuses.get(container.text("name"))) and actual.has("resources"):
            held = read_amounts(actual.child("resources").child("requests"))
            held |= read_amounts(actual.child("allocatedResources"))
            amounts = held if infeasible else Counter({**amounts, **(amounts | held)})
        return Counter({**if_unset, **amounts})

    running: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.children("initContainers"):
        starting |= running + of(container)
        if _is_sidecar(container):
            running += of(container)
    for container in spec.children("containers"):
        running += of(container)
    of_the_pod = spec.child("resources")
    limits, requests = (read_amounts(of_the_pod.child(key)) for key in ("limits", "requests"))
    total = Counter({**limits, **(running | starting), **requests})
    total += read_amounts(spec.child("overhead"))
    return {name: min(amount, LARGEST_AMOUNT) for name, amount in total.items()}


def _asked(container: Fields) -> Counter[str]:
    """A limit without a request is the request too."""
    resources = container.child("resources")
    limits, requests = (read_amounts(resources.child(key)) for key in ("limits", "requests"))
    return Counter({**limits, **requests})
