"""The pod pipeline over objects that a test feeds by hand, with a clock that it steps."""

import asyncio
import copy
import itertools
import math
from collections import defaultdict
from dataclasses import replace
from http import HTTPStatus

from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.engine.decision import AS_PREPARED, Decision
from extender.engine.nodes import Candidates
from extender.engine.plugins import Verb
from extender.kube.client import USER_AGENT, ApiError
from extender.kube.fields import Fields
from extender.kube.store import key_of
from extender.pods.cluster.pod import read_pod
from extender.pods.scheduling.assembly import assemble
from extender.pods.scheduling.pipeline import Filtered
from extender.sandbox import objects
from extender.sandbox.api import API_VERSIONS, NAMESPACED, path_of, plural
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.pools import Pool, storage_node

NODES = ["a", "b", "c"]
PREFER_A = {
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}]
    }
}


class ManualClock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class StandInClient:
    """Reads from a dictionary, and records writes."""

    def __init__(self):
        self.objects = {}
        self.reads = []
        self.created = []
        self.patched = []
        self.failures = []
        self.versions = itertools.count(1)

    def _maybe_fail(self):
        if self.failures and (failure := self.failures.pop(0)):
            raise failure

    async def get(self, path, query=None, timeout=None):
        self.reads.append(path)
        self._maybe_fail()
        if served := [k for k, v in API_VERSIONS.items() if path in (f"/api/{v}", f"/apis/{v}")]:
            kinds = ({"kind": k, "name": plural(k), "namespaced": k in NAMESPACED} for k in served)
            return {"resources": list(kinds)}
        if path not in self.objects:
            raise ApiError(HTTPStatus.NOT_FOUND, f"{path} not found")
        return self.objects[path]

    async def create(self, path, body):
        self._maybe_fail()
        self.created.append((path, body))

    async def dry_run(self, method, path, body, patch_style=""):
        """Accepts anything, and sets no default."""
        if patch_style == "json":
            body = {step["path"][1:]: step["value"] for step in body}
            return self.objects[path] | {"spec": body["spec"]}
        return merged(self.objects[path], body) if patch_style else body

    async def merge_patch(self, path, body):
        self._maybe_fail()
        self.patched.append((path, body))
        if "/persistentvolumeclaims/" in path:
            version = {"metadata": {"resourceVersion": str(next(self.versions))}}
            current = merged({"metadata": {"annotations": {}}}, self.objects[path])
            self.objects[path] = merged(merged(current, body), version)
        return self.objects.get(path, {})

    strategic_patch = merge_patch

    async def json_patch(self, path, steps):
        """On a field of a field, as all of ours are."""
        self._maybe_fail()
        self.patched.append((path, steps))
        raw = copy.deepcopy(self.objects[path.removesuffix("/status")])
        for step in steps:
            _, part, field = step["path"].split("/")
            if step["op"] == "add":
                raw.setdefault(part, {})[field] = step["value"]
                raw["metadata"]["managedFields"] = nominated_by(USER_AGENT)
            elif step["op"] == "remove":
                del raw[part][field]
                raw["metadata"]["managedFields"] = []
            elif raw.get(part, {}).get(field) != step["value"]:
                raise ApiError(HTTPStatus.UNPROCESSABLE_ENTITY, "a test of the patch failed")
        raw["metadata"]["resourceVersion"] = str(next(self.versions))
        self.objects[path.removesuffix("/status")] = raw
        return raw


def nominated_by(manager):
    """The managed fields of a pod whose nomination that manager wrote."""
    return [{"manager": manager, "fieldsV1": {"f:status": {"f:nominatedNodeName": {}}}}]


def _path(raw):
    return path_of(raw["kind"], raw["metadata"]["name"], raw["metadata"].get("namespace"))


def with_uid(raw):
    return merged({"metadata": {"uid": f"uid-{raw['metadata']['name']}"}}, raw)


def volume_of(claim):
    return f"pvc-uid-{claim}"


def scripted_waits(world, each=0.25):
    """Stands in for waiting: each wait runs the next step, or times out if there is none."""

    class Waits:
        def __init__(self):
            self.steps, self.timeouts = [], []

        async def __call__(self, _topics, timeout):
            self.timeouts.append(round(timeout, 6))
            comes = bool(self.steps) and each <= timeout
            world.clock.now += each if comes else timeout
            if comes:
                self.steps.pop(0)()
            return comes

    world.context.signals.wait = Waits()
    return world.context.signals.wait


async def work_off(worker):
    while not worker.step():
        await worker.drain()


class World:
    def __init__(self, started=True, parts=None, **settings):
        self._parts = parts or {}
        self.clock = ManualClock()
        self.client = StandInClient()
        self._options = options_of(
            Settings(**{"startup_quiet": 0, "max_cache_age": "999h", **settings})
        )
        if "provider_budget" not in settings:  # So that a busy machine changes no answer.
            self._options = replace(self._options, provider_budget=60, wait_budget=math.inf)
        self._boot()
        self.add(
            objects.storage_class("hdd"),
            objects.storage_class("ssd", poolClass="SSD"),
            objects.storage_class("mirrored", replicaNumber="2"),
            objects.storage_class("thin", thin="True"),
            objects.disk_class("raw"),
        )
        if started:
            self.service.start()

    def assemble(self):
        return assemble(self.client, self._options, self.clock, **self._parts)

    def _boot(self):
        self.service = self.assemble()
        self.context = self.service.context
        self.pipeline = self.service.pipeline
        self.storage = self.service.volumes.storage
        self.hwameistor = self.service.volumes.drivers[0]
        self.cost_sources = self.service.policies.cost_sources
        self.waker = self.pipeline.waker
        self.notices = []
        self.context.events._backlog.put = lambda _, notice: self.notices.append(notice)

    def restart(self, order=list):
        self._boot()
        for raw in order(self.client.objects.values()):
            self.show(raw)
        self.service.start()

    def write(self, raw):
        """Stores an object on the API server, where the watch has not reported it yet."""
        raw = merged(
            with_uid(raw), {"metadata": {"resourceVersion": str(next(self.client.versions))}}
        )
        self.client.objects[_path(raw)] = raw
        return raw

    def erase(self, kind, name):
        return self.client.objects.pop(path_of(kind, name))

    def show(self, raw):
        self.context.cache.stores[raw["kind"]].put(raw)

    def hide(self, raw):
        self.context.cache.stores[raw["kind"]].remove(key_of(raw))

    def add(self, *raws):
        for raw in raws:
            self.show(self.write(raw))

    def get(self, kind, name):
        return self.client.objects[path_of(kind, name)]

    def patch(self, kind, name, **changes):
        self.add(merged(self.get(kind, name), changes))

    def delete(self, kind, name):
        self.hide(self.erase(kind, name))

    def advance(self, seconds):
        self.clock.now += seconds
        self.context.deadlines.run_due()

    def node(self, name, gib=20, state="Ready", **volumes):
        """A storage node with one HDD pool, whose status lists these volumes of so many GiB."""
        pool = Pool(gib * GIB, {volume: size * GIB for volume, size in volumes.items()})
        self.add(storage_node(name, {"HDD": pool}, state))

    def nodes(self, gib=20, names=NODES):
        for name in names:
            self.node(name, gib)

    def claim(self, name, gib, storage_class="hdd", **spec):
        self.add(objects.claim(name, int(gib * GIB), storage_class, **spec))

    def bound(self, claim, nodes, gib=1, **options):
        """A Bound claim whose PersistentVolume and LocalVolume have different names."""
        self.add(
            objects.local_volume(f"lv-{claim}", gib * GIB, nodes, **options),
            objects.persistent_volume(f"pv-{claim}", gib * GIB, handle=f"lv-{claim}"),
            objects.bound_claim(claim, gib * GIB, f"pv-{claim}"),
        )

    def snapshot(self, name, claim, nodes, gib=1, thin=False, **options):
        self.add(
            objects.snapshot(name, claim, **options),
            objects.local_snapshot(name, f"lv-{claim}", gib * GIB, nodes, thin=thin),
        )

    def annotate(self, claim, annotations):
        self.patch("PersistentVolumeClaim", claim, metadata={"annotations": annotations})

    def annotations(self, claim):
        return self.get("PersistentVolumeClaim", claim)["metadata"].get("annotations", {})

    def select(self, claim, node):
        self.annotate(claim, {SELECTED_NODE: node})

    def pod(self, name, *claims, **spec):
        """Creates a pod, and returns it as a verb would receive it."""
        self.add(objects.pod(name, *claims, **spec))
        return read_pod(Fields(self.get("Pod", name)))

    def nominate(self, pod, node):
        """As kube-scheduler does it. None clears the nomination."""
        managed = {"managedFields": nominated_by("kube-scheduler") if node else []}
        self.patch("Pod", pod, metadata=managed, status={"nominatedNodeName": node})

    def pod_in(self, namespace, *claims, **spec):
        pod = merged(objects.pod("p", *claims, **spec), {"metadata": {"namespace": namespace}})
        return read_pod(Fields(pod))

    def judge(self, *claims, nodes=NODES, pod=None, hold=False, prepared=False, **spec):
        """filter's answer at this instant: it neither waits nor, unless asked, holds."""
        pod = pod or read_pod(
            Fields(with_uid(objects.pod("-".join(["pod", *claims]), *claims, **spec)))
        )
        candidates = Candidates(self.context.index, nodes)
        decision = self.pipeline.decider.decide(pod, candidates.mask())
        if prepared:
            decision = Decision(decision.offered, decision.results, AS_PREPARED)
        if hold:
            decision.hold(Verb.FILTER)
        return Filtered.of(decision, candidates)

    def passing(self, *claims, **options):
        """Where it can run, once we have written to its claims."""
        result = self.judge(*claims, prepared=True, **options)
        assert not result.parked
        return list(result.passed)

    def reason(self, *claims, **options):
        """The one reason for which every node is refused."""
        result = self.judge(*claims, **options)
        assert (list(result.passed), result.parked) == ([], "")
        (reason,) = set(result.refused.values())
        return reason

    def scores(self, *claims, nodes=NODES, **spec):
        pod = read_pod(Fields(objects.pod("scored", *claims, **spec)))
        candidates = Candidates(self.context.index, nodes)
        return (
            self.pipeline.decider.decide(pod, candidates.mask())
            .scores(candidates.positions)
            .tolist()
        )

    def metric(self, name, **labels):
        return self.context.metrics.get_sample_value(name, labels)

    async def written(self):
        """Lets the writes to claims land, and returns the annotations that changed, by claim."""
        self.client.patched.clear()
        self.context.deadlines.run_due()
        while (pause := self.storage.writer.worker.step()) < 0.1:
            self.clock.now += pause
            await self.storage.writer.worker.drain()
        changed = defaultdict(dict)
        for path, body in self.client.patched:
            changed[path.rpartition("/")[2]] |= body["metadata"]["annotations"]
        return changed

    async def woken(self):
        """Lets the waker do all that is due, and returns the names of the pods that it patched."""
        self.client.patched.clear()
        await work_off(self.waker.worker)
        return [path.rpartition("/")[2] for path, _ in self.client.patched]

    async def woken_once_asked(self):
        """The timer has the providers asked, and only their answers wake a pod."""
        woken = await self.woken()
        while calls := self.cost_sources.caller.tasks:
            await asyncio.wait(calls)
            woken += await self.woken()
        return woken
