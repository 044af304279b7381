"""LimitRanges, for where a dry run cannot apply them: the release brings its own, say."""

from collections.abc import Iterator, Sequence

from extender.advice.release.dry_run import Refused
from extender.advice.release.quotas import pod_totals
from extender.kube.fields import Fields, Json
from extender.pods.cluster.resources import Amounts, read_amounts

_CONTAINERS = ("initContainers", "containers")


def with_defaults(spec: Fields, ranges: Sequence[Fields]) -> Json:
    """The pod's spec with the default requests and limits in its containers."""
    default_limits: Json = {}
    default_requests: Json = {}
    for item in _items(ranges, "Container"):
        limits = item.child("max").data | item.child("default").data
        requests = item.child("min").data | limits | item.child("defaultRequest").data
        default_limits, default_requests = limits | default_limits, requests | default_requests

    def defaulted(container: Fields) -> Json:
        own = container.child("resources")
        limits = own.child("limits").data
        requests = default_requests | limits | own.child("requests").data
        resources = own.data | {"limits": default_limits | limits, "requests": requests}
        return container.data | {"resources": resources}

    if not default_requests:
        return spec.data
    return spec.data | {kind: list(map(defaulted, spec.children(kind))) for kind in _CONTAINERS}


def check_pod(spec: Fields, ranges: Sequence[Fields]) -> None:
    """Raises Refused."""
    for item in _items(ranges, "Container"):
        for container in (each for kind in _CONTAINERS for each in spec.children(kind)):
            resources = container.child("resources")
            requests, limits = (read_amounts(resources.child(k)) for k in ("requests", "limits"))
            _check(item, requests, limits)
    for item in _items(ranges, "Pod"):
        _check(item, *pod_totals(spec, Fields({})))


def check_claim(spec: Fields, ranges: Sequence[Fields]) -> None:
    """Raises Refused."""
    for item in _items(ranges, "PersistentVolumeClaim"):
        requests = read_amounts(spec.child("resources").child("requests"))
        _check(item, requests, requests)


def _items(ranges: Sequence[Fields], kind: str) -> Iterator[Fields]:
    items = (item for each in ranges for item in each.child("spec").children("limits"))
    return (item for item in items if item.text("type") == kind)


def _check(item: Fields, requests: Amounts, limits: Amounts) -> None:
    def refuse(bound: str, name: str) -> Refused:
        value = item.child(bound).data[name]
        return Refused(f"a LimitRange's {bound} for {name} of a {item.text('type')} is {value}")

    for name, least in read_amounts(item.child("min")).items():
        if requests.get(name, 0) < least:
            raise refuse("min", name)
    for name, most in read_amounts(item.child("max")).items():
        if name not in limits or max(limits[name], requests.get(name, 0)) > most:
            raise refuse("max", name)
    ratios = item.child("maxLimitRequestRatio").data
    for name, ratio in ratios.items():
        thousandths = read_amounts(Fields({"cpu": ratio}))["cpu"]
        if not 0 < limits.get(name, 0) * 1000 <= thousandths * requests.get(name, 0):
            raise refuse("maxLimitRequestRatio", name)
    for name, limit in limits.items():
        if requests.get(name, 0) > limit and item.text("type") == "Container":
            raise Refused(f"its request for {name} is above the limit that a LimitRange gives it")
