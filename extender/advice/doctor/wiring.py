"""Compares a scheduler configuration with the one that we ship."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources

import durationpy
from yarl import URL

from extender.advice.doctor import plugins
from extender.advice.doctor.versions import Version
from extender.advice.installations import Serving
from extender.kube.fields import Fields
from extender.pods.framework.findings import Level
from extender.yaml_files import mapping_in

DEFAULT = "default-scheduler"
EARLY_RETRIES_FROM = (1, 33)
"""From this version on, an idle kube-scheduler takes refused pods out of backoff."""
DEFAULT_BACKOFF = 10
STORAGE_SCORE_FROM = (1, 37)
"""From this version on, VolumeBinding scores nodes by default."""

_EXITS = "kube-scheduler does not start"
_VERBS = ("filterVerb", "prioritizeVerb", "preemptVerb", "bindVerb")
_AS_GOOD = {"prioritizeVerb": "prioritize"}
"""Not what we ship, but kube-scheduler chooses the same nodes with it."""
_WHY = {
    "filterVerb": "pods can land away from their data",
    "prioritizeVerb": "emptier and cheaper nodes are not preferred",
    "preemptVerb": "pods are evicted in vain",
    "bindVerb": "static volumes go unchecked, and underlay paths are not allocated",
    "weight": "our score can override a pod's own wishes",
    "nodeCacheCapable": "every call carries whole nodes",
    "ignorable": "pods land anywhere while the extender is down",
}


@dataclass(frozen=True, slots=True)
class Misconfiguration:
    setting: str
    should: str
    otherwise: str
    level: Level = "failure"

    def __str__(self) -> str:
        return f"{self.setting} should {self.should}; otherwise {self.otherwise}"


@cache
def _shipped() -> Fields:
    file = resources.files("extender") / "scheduler-config.yaml"
    return Fields(mapping_in(file.read_bytes(), "the shipped configuration"))


def _named(config: Fields) -> list[tuple[str, Fields]]:
    profiles = config.children("profiles") or [Fields({})]
    return [(each.text("schedulerName") or DEFAULT, each) for each in profiles]


def profiles_of(config: Fields) -> list[str]:
    return [name for name, _ in _named(config)]


def misconfigurations(
    config: Fields, version: Version, names: frozenset[str], beside: Serving
) -> Iterator[Misconfiguration]:
    """`beside` is the extender in the scheduler's own pod, if any. Raises ValueError."""
    shipped, profiles = _shipped(), profiles_of(config)
    # A cluster's main scheduler is tuned for more than our pods.
    tuning: Level = "warning" if DEFAULT in profiles else "failure"
    for key in ("apiVersion", "kind"):
        if config.text(key) != shipped.text(key):
            yield Misconfiguration(key, f"be {shipped.text(key)}", _EXITS)
    for key in ("qps", "burst"):
        least = shipped.child("clientConnection").integer(key)
        given = config.child("clientConnection").data.get(key)
        if not isinstance(given, int | float) or 0 <= given < least:
            why = "a burst's writes to claims queue up"
            yield Misconfiguration(f"clientConnection.{key}", f"be {least}", why, tuning)
    yield from _election(config, beside)
    yield from _backoff(config, version, tuning)
    if len(set(profiles)) < len(profiles):
        yield Misconfiguration("profiles", "have different names", _EXITS)
    if DEFAULT not in profiles and names.isdisjoint(profiles):
        wanted = " or ".join(sorted(names))
        yield Misconfiguration("profiles", f"include {wanted}", "none of our pods is scheduled")
    elif beside.port and (unknown := set(profiles) - names):
        why = "its pods are not woken after a restart"
        yield Misconfiguration(
            "the extender's schedulerNames", f"include {min(unknown)}", why, "warning"
        )
    for name, profile in _named(config):
        yield from _profile(f"profiles[{name}]", profile, tuning)
        yield from _plugins(f"profiles[{name}]", profile.child("plugins"), version)
        if version >= STORAGE_SCORE_FROM and _scores_storage(profile.child("plugins")):
            why = "it ranks nodes by free space that we have already reserved"
            yield Misconfiguration(
                f"profiles[{name}]: VolumeBinding at score", "be disabled", why, tuning
            )
    yield from _extenders(config, beside)


def _election(config: Fields, beside: Serving) -> Iterator[Misconfiguration]:
    election, key = config.child("leaderElection"), "leaderElection.resourceName"
    elects = election.data.get("leaderElect", True)
    name = election.text("resourceName") or "kube-scheduler"
    lease = f"{election.text('resourceNamespace') or 'kube-system'}/{name}"
    if elects and lease == "kube-system/kube-scheduler" and DEFAULT not in profiles_of(config):
        ours = _shipped().child("leaderElection").text("resourceName")
        yield Misconfiguration(key, f"be {ours}", "it competes with the cluster's own scheduler")
    elif beside.lease and not (elects and lease == beside.lease):
        should = f"be on, with the extender's Lease {beside.lease}"
        yield Misconfiguration("leaderElection", should, "the extender stays on standby")


def _backoff(config: Fields, version: Version, tuning: Level) -> Iterator[Misconfiguration]:
    key = "podMaxBackoffSeconds"
    longest = config.integer(key) or DEFAULT_BACKOFF
    if version and version < EARLY_RETRIES_FROM:
        if longest != 1:
            yield Misconfiguration(key, "be 1", "a woken pod waits out a longer backoff", tuning)
    elif longest < DEFAULT_BACKOFF:
        # Earlier releases shipped the short backoff for every version, and it still works.
        why = "a crowd of refused pods starves those of lower priority"
        yield Misconfiguration(key, "be left out", why, "warning")


def _profile(where: str, profile: Fields, tuning: Level) -> Iterator[Misconfiguration]:
    arguments = {each.text("name"): each.child("args") for each in profile.children("pluginConfig")}
    key = "minCandidateNodesPercentage"
    if arguments.get("DefaultPreemption", Fields({})).integer(key) != 100:
        why = "preemption may miss the node with the data"
        yield Misconfiguration(f"{where}: DefaultPreemption's {key}", "be 100", why, tuning)


def _plugins(where: str, points: Fields, version: Version) -> Iterator[Misconfiguration]:
    for point in points.data:
        off, on = (
            {each.text("name") for each in points.child(point).children(key)}
            for key in ("disabled", "enabled")
        )
        for name in sorted(on):
            if level := plugins.lack_of(name, version):
                verb = "does" if level == "failure" else "may"
                why = f"an unmodified kube-scheduler {verb} not start"
                yield Misconfiguration(f"{where}: the plugin {name}", "be removed", why, level)
        needed = point in ("multiPoint", "preFilter", "filter", "reserve", "preBind")
        if needed and off & {"VolumeBinding", "*"} and "VolumeBinding" not in on:
            why = "no claim gets its node"
            yield Misconfiguration(f"{where}: VolumeBinding at {point}", "be enabled", why)


def _scores_storage(points: Fields) -> bool:
    off, on = (
        {each.text("name") for each in points.child("score").children(key)}
        for key in ("disabled", "enabled")
    )
    return "VolumeBinding" in on or off.isdisjoint({"VolumeBinding", "*"})


def _agrees(entry: Fields, key: str) -> bool:
    shipped = _shipped().children("extenders")[0].data[key]
    return (entry.data.get(key) or False) in (shipped, _AS_GOOD.get(key, shipped))


def our_entry(config: Fields, beside: Serving) -> Fields | None:
    """Other products use verbs like ours too, so it needs our address, or more of a likeness."""
    shipped = _shipped().children("extenders")[0]
    port = beside.port or URL(shipped.text("urlPrefix")).port
    by_address, by_likeness = [], []
    for entry in config.children("extenders"):
        url = URL(entry.text("urlPrefix"))
        same = sum(_agrees(entry, verb) for verb in _VERBS)
        other = sum(bool(entry.text(verb)) for verb in _VERBS) - same
        if url.path.strip("/"):
            continue
        if url.port == port and same > other:
            by_address.append(entry)
        elif same >= len(_VERBS) - 1 and not entry.children("managedResources"):
            by_likeness.append(entry)
    return next(iter(by_address + by_likeness), None)


def _extenders(config: Fields, beside: Serving) -> Iterator[Misconfiguration]:
    binders = [each for each in config.children("extenders") if each.text("bindVerb")]
    if len(binders) > 1:
        both = " and ".join(each.text("urlPrefix") for each in binders)
        yield Misconfiguration(f"only one of the extenders {both}", "have a bindVerb", _EXITS)
    if not (ours := our_entry(config, beside)):
        yield Misconfiguration("extenders", "include ours", "the extender is never asked")
        return
    shipped, url = _shipped().children("extenders")[0], URL(ours.text("urlPrefix"))
    scheme = "https" if beside.tls else "http"
    if beside.port and (url.scheme, url.port) != (scheme, beside.port):
        should = f"be {scheme}://127.0.0.1:{beside.port}"
        yield Misconfiguration("the extender's urlPrefix", should, "no call reaches it")
    for key, why in _WHY.items():
        if not _agrees(ours, key):
            gave_way = key == "bindVerb" and binders and not ours.text(key)
            should = f"be {str(shipped.data[key]).lower()}"
            if gave_way:
                should += ", in a scheduler where no other extender binds"
            yield Misconfiguration(
                f"the extender's {key}", should, why, "warning" if gave_way else "failure"
            )
    if ours.children("managedResources"):
        why = "only pods that request them are checked"
        yield Misconfiguration("the extender's managedResources", "be empty", why)
    least = shipped.text("httpTimeout")
    if durationpy.from_str(ours.text("httpTimeout") or "5s") < durationpy.from_str(least):
        why = "a slow bind fails without its cause"
        yield Misconfiguration("the extender's httpTimeout", f"be {least}", why)
