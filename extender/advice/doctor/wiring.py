"""Compares a scheduler configuration with the one that we ship."""

from collections.abc import Iterator
from importlib import resources

import durationpy

from extender.kube.fields import Fields
from extender.yaml_files import mapping_in

Version = tuple[int, ...]

EARLY_RETRIES_FROM = (1, 33)
"""From this version on, an idle kube-scheduler takes refused pods out of backoff."""
DEFAULT_BACKOFF = 10

_WHY = {
    "filterVerb": "pods can land away from their data",
    "prioritizeVerb": "emptier and cheaper nodes are not preferred",
    "preemptVerb": "pods are evicted in vain",
    "bindVerb": "static volumes go unchecked, and underlay paths are not allocated",
    "weight": "our score can override a pod's own wishes",
    "nodeCacheCapable": "every call carries whole nodes",
    "ignorable": "pods land anywhere while the extender is down",
}


def differences(config: Fields, profiles: frozenset[str]) -> Iterator[tuple[str, object, str]]:
    """Each setting that is off, what it should be, and what follows. Raises ValueError."""
    file = resources.files("extender") / "scheduler-config.yaml"
    shipped = Fields(mapping_in(file.read_bytes(), "the shipped configuration"))
    for key in ("apiVersion", "kind"):
        if config.text(key) != shipped.text(key):
            yield key, shipped.text(key), "kube-scheduler does not start"
    for key in ("qps", "burst"):
        least, given = (
            shipped.child("clientConnection").integer(key),
            config.child("clientConnection").data.get(key),
        )
        if not isinstance(given, int | float) or 0 <= given < least:
            yield f"clientConnection.{key}", least, "a burst's writes to claims queue up"
    served = {
        each.text("schedulerName") or "default-scheduler": each
        for each in config.children("profiles")
    }
    election = config.child("leaderElection")
    shares_lease = election.text("resourceName") in ("", "kube-scheduler")
    if (
        election.data.get("leaderElect", True)
        and shares_lease
        and served
        and "default-scheduler" not in served
    ):
        name = shipped.child("leaderElection").text("resourceName")
        yield "leaderElection.resourceName", name, "it competes with the cluster's own scheduler"
    if not profiles & served.keys():
        yield (
            "profiles",
            f"include {' or '.join(sorted(profiles))}",
            "none of our pods is scheduled",
        )
    for name, profile in served.items():
        yield from _profile(f"profiles[{name}]", profile, config)
    yield from _extender(config.children("extenders"), shipped.children("extenders")[0])


def backoff_advice(config: Fields, version: Version) -> tuple[str, object, str] | None:
    """As `differences` gives it, for the one setting that depends on kube-scheduler's version."""
    key = "podMaxBackoffSeconds"
    longest = config.integer(key) or DEFAULT_BACKOFF
    if version < EARLY_RETRIES_FROM:
        return None if longest == 1 else (key, 1, "a woken pod waits out a longer backoff")
    if longest < DEFAULT_BACKOFF:
        return key, "left out", "a crowd of refused pods starves those of lower priority"
    return None


def _profile(where: str, profile: Fields, config: Fields) -> Iterator[tuple[str, object, str]]:
    key = "percentageOfNodesToScore"
    if (profile if profile.has(key) else config).integer(key) != 100:
        setting = f"{where}.{key}" if profile.has(key) else key
        yield setting, 100, "the node with a pod's data may not be offered"
    arguments = {each.text("name"): each.child("args") for each in profile.children("pluginConfig")}
    key = "minCandidateNodesPercentage"
    if arguments.get("DefaultPreemption", Fields({})).integer(key) != 100:
        yield (
            f"{where}: DefaultPreemption's {key}",
            100,
            "preemption may miss the node with the data",
        )
    plugins = profile.child("plugins")
    for point in ("multiPoint", "preFilter", "filter", "reserve", "preBind"):
        off, on = (
            {each.text("name") for each in plugins.child(point).children(k)}
            for k in ("disabled", "enabled")
        )
        if off & {"VolumeBinding", "*"} and "VolumeBinding" not in on:
            yield f"{where}: VolumeBinding at {point}", "enabled", "no claim gets its node"


def _extender(extenders: list[Fields], shipped: Fields) -> Iterator[tuple[str, object, str]]:
    if not extenders:
        yield "extenders", "include ours", "the extender is never asked"
        return
    # Of several, ours is the one that is most like it.
    ours = max(
        extenders, key=lambda each: sum(each.data.get(k) == v for k, v in shipped.data.items())
    )
    for key, why in _WHY.items():
        if (ours.data.get(key) or False) != shipped.data[key]:
            yield f"the extender's {key}", str(shipped.data[key]).lower(), why
    if ours.children("managedResources"):
        yield "the extender's managedResources", "empty", "only pods that request them are checked"
    least = shipped.text("httpTimeout")
    if durationpy.from_str(ours.text("httpTimeout") or "5s") < durationpy.from_str(least):
        yield "the extender's httpTimeout", least, "a slow bind fails without its cause"
