"""Releases as people have them, drawn from a random source, and how answers are compared."""

import contextlib
from functools import partial

from extender.pods.cluster.nodes import CAPACITY_ANNOTATION
from extender.sandbox import csi, objects
from extender.sandbox.background import unless_gone
from extender.sandbox.migrations import replica_nodes
from extender.sandbox.objects import GIB, merged
from extender.sandbox.pools import Pool
from extender.sandbox.process import SandboxError
from tests.support import random_clusters as draw
from tests.support import refusals
from tests.support.local_path import PROVISIONER, LocalPathProvisioner
from tests.support.waiting import eventually

CLASSES = ["hdd", "mirrored", "thin", "raw", "lvm", "local-path", "manual"]


class FolderProvisioner(LocalPathProvisioner):
    """Leaves the claims of other classes to their own drivers."""

    def _on_claim(self, change, claim):
        if claim["spec"].get("storageClassName") == "local-path":
            super()._on_claim(change, claim)


def controller(kind, name, pod, *claims, **spec):
    labels = {"app": name}
    containers = [each | {"image": "app:1"} for each in pod["spec"]["containers"]]
    template = {"metadata": {"labels": labels}, "spec": pod["spec"] | {"containers": containers}}
    if kind == "Job":
        template["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": labels}
    if claims:
        spec["volumeClaimTemplates"] = [
            merged(c, {"metadata": {"namespace": None}}) for c in claims
        ]
    return objects.new(kind, name, spec={"template": template, **spec})


def with_image(raw, image="app:2", **changes):
    containers = raw["spec"]["template"]["spec"]["containers"]
    spec = {"containers": [each | {"image": image, **changes} for each in containers]}
    return merged(raw, {"spec": {"template": {"spec": spec}}})


def static_volume(name, node, gib):
    volume = csi.local_persistent_volume(name, gib * GIB, "manual", {draw.HOST: node})
    local = {"csi": None, "local": {"path": "/disk"}, "persistentVolumeReclaimPolicy": "Retain"}
    return merged(volume, {"spec": local})


async def furnish(random, site):
    """Five nodes, each with room of every driver, and perhaps static volumes."""
    names, storage = [f"n{number}" for number in range(5)], site.cluster.storage
    await site.api.create(objects.storage_class("manual", "kubernetes.io/no-provisioner"))
    await site.api.create(csi.csi_class("local-path", PROVISIONER))
    for name in names:
        folder = {CAPACITY_ANNOTATION: f"local-path={random.choice([40, 100])}Gi"}
        metadata = {"labels": {csi.NODE_KEY: name}, "annotations": folder}
        node, thin = merged(draw.node(random, name), {"metadata": metadata}), 25 * GIB
        pool = Pool(random.choice([50, 100]) * GIB + thin, thin_size=thin, thin_ratio="2.0")
        await storage.add_node(name, node, HDD=pool)
        await storage.add_disk_node(name, HDD=[50 * GIB] * random.randint(1, 2))
        await site.csi.publish_pool([name], random.choice([40, 100]) * GIB)
        for disk in range(random.randint(0, 2)):
            await site.api.create(static_volume(f"{name}-{disk}", name, random.choice([20, 50])))


def policies(random, namespace):
    hard = random.choice([{"pods": "3"}, {"requests.cpu": "2"}, {"requests.storage": "100Gi"}])
    defaults = {"type": "Container", "defaultRequest": {"cpu": "700m", "memory": "1Gi"}}
    quota = objects.new("ResourceQuota", "quota", spec={"hard": hard})
    ranges = objects.new("LimitRange", "range", spec={"limits": [defaults]})
    chosen = [each for each in (quota, ranges) if random.random() < 0.35]
    return [merged(each, {"metadata": {"namespace": namespace}}) for each in chosen]


def workload(random, name):
    kind = random.choice(["StatefulSet"] * 4 + ["Deployment"] * 2 + ["DaemonSet", "Job"])
    # One rule about each other at most, or the count would depend on how ties are broken.
    traits = random.choice([[], [], [draw.avoiding], [partial(draw.spreading, most=1)]])
    traits = [*traits, *random.sample(draw.OF_THE_NODE[:-1], random.choice([0, 0, 1]))]
    pod, count = draw.pod(random, name, *traits, app=name, about=name), random.randint(1, 6)
    # Or CPU would run out before any disk does.
    if random.random() < (0.7 if kind == "StatefulSet" else 0.3):
        del pod["spec"]["containers"][0]["resources"]
    if kind == "StatefulSet":
        claims = [
            objects.claim(
                f"data{at}", random.choice(["15Gi", "30Gi", "45Gi", "45Gi"]), random.choice(CLASSES)
            )
            for at in range(random.choice([1, 1, 2]))
        ]
        policy = random.choice(["OrderedReady", "Parallel"])
        return controller(kind, name, pod, *claims, replicas=count, podManagementPolicy=policy)
    if kind == "Deployment":
        no_surge = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        strategy = random.choice([{}, {}, no_surge, {"type": "Recreate"}])
        return controller(kind, name, pod, replicas=count, strategy=strategy)
    return controller(kind, name, pod, **({"parallelism": count} if kind == "Job" else {}))


def upgraded(random, raw):
    if raw["kind"] == "Job":  # Its template cannot change.
        return with_image(merged(raw, {"metadata": {"name": f"again-{raw['metadata']['name']}"}}))
    larger = {"resources": {"requests": {"cpu": random.choice(["1", "3"])}}}
    raw = with_image(raw, **random.choice([{}, larger]))
    if raw["kind"] == "StatefulSet":
        raw["spec"]["replicas"] += random.choice([0, 0, 1])
    return raw


async def mishap(random, space, running):
    """A node that has pods of the release is cordoned, dies or is deleted, and they are evicted."""
    api, node = space.api, random.choice(sorted(running.values()))
    what = random.choice(["cordoned", "cordoned", "dead", "deleted"])
    if what == "cordoned":
        await api.patch("Node", node, {"spec": {"unschedulable": True}})
    elif what == "deleted":
        await api.delete("Node", node)
    else:
        taints = [
            {"key": "node.kubernetes.io/unreachable", "effect": effect}
            for effect in ("NoSchedule", "NoExecute")
        ]
        unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        await api.patch("Node", node, {"spec": {"taints": taints}})
        await api.patch("Node", f"{node}/status", {"status": unknown})
    for name in (name for name, its_node in running.items() if its_node == node):
        with unless_gone():  # A DaemonSet's controller may have been quicker.
            await api.delete("Pod", name, space.name)
    await space.at_rest()


def against_fit(pods, running):
    sure = sum(bool(each["node"]) and not each["atRisk"] for each in pods)
    possible = sum(bool(each["node"]) or each["atRisk"] for each in pods)
    if not sure <= len(running) <= possible:
        yield f"{running} run, and we said {sure} to {possible}"


async def against_pending(space, seen):
    """Adds the causes that were compared to `seen`.

    kube-scheduler's words are those of its last attempt, and other pods may have come since. So a
    pod about which the two differ is replaced, and only what differs then counts.
    """
    problems = await _differences(space, seen)
    if problems:
        count = len(await space.api.items("Pod", space.name))
        for name in problems:
            await space.api.delete("Pod", name, space.name)

        async def replaced():
            pods = await space.api.items("Pod", space.name)
            return sum("deletionTimestamp" not in each["metadata"] for each in pods) >= count

        # An ordered StatefulSet replaces none while an earlier member waits.
        with contextlib.suppress(SandboxError):
            await eventually(replaced, "the pods to be replaced", 15)
        await space.at_rest()
        problems = await _differences(space, seen)
    return [f"{name}: {each}" for name, each in problems.items()]


async def _differences(space, seen):
    waiting, messages = await space.causes_and_refusals()
    problems = dict.fromkeys(waiting.keys() ^ messages.keys(), "only one of the two has it")
    for name in waiting.keys() & messages.keys():
        seen.add(waiting[name]["cause"])
        data_nodes = await _data_nodes(space, name)
        version = space.plane.version
        if found := list(refusals.differences(waiting[name], messages[name], data_nodes, version)):
            problems[name] = f"{found}: {messages[name]!r} against {waiting[name]['causes']}"
    return problems


async def _data_nodes(space, pod):
    """The nodes that have all of its volumes, as their drivers say. None if it has none yet."""
    api, places = space.api, []
    for use in (await api.get("Pod", pod, space.name))["spec"].get("volumes", ()):
        claim = use["persistentVolumeClaim"]["claimName"]
        spec = (await api.get("PersistentVolumeClaim", claim, space.name))["spec"]
        if not (name := spec.get("volumeName")):
            continue
        if affinity := (await api.get("PersistentVolume", name))["spec"].get("nodeAffinity"):
            (term,) = affinity["required"]["nodeSelectorTerms"]
            places.append({*term["matchExpressions"][0]["values"]})
        elif spec["storageClassName"] == "raw":
            disk = await api.get("LocalDiskVolume", name)
            places.append({*disk["spec"]["accessibility"]["nodes"]})
        else:
            places.append({*replica_nodes(await api.get("LocalVolume", name))})
    nodes = {each["metadata"]["name"]: each for each in await api.items("Node")}
    return {name: nodes.get(name) for name in set.intersection(*places)} if places else None
