"""Releases as people have them, drawn from a random source, and how answers are compared."""

from functools import partial

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support import random_clusters as draw

CLASSES = ["hdd", "hdd", "mirrored", "raw", "lvm", "lvm", "manual"]
SCHEDULER_WORDS = {
    "cordon": ["were unschedulable"],
    "taint": ["untolerated taint"],
    "node-not-ready": ["untolerated taint"],
    "node-affinity": ["node affinity/selector", "NodeAffinity"],
    "ports": ["free ports"],
    "cpu": ["Insufficient cpu"],
    "memory": ["Insufficient memory"],
    "resources": ["Insufficient example.com", "Too many pods"],
    "spread": ["topology spread"],
    "pod-affinity": ["affinity rules"],
    "binding": ["persistent volumes to bind", "node affinity"],
}
"""For each cause that pending may give. Our own rules' words begin with `refused`."""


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
    """Five nodes, each with some of: an LVM pool, raw disks, a published pool, static volumes."""
    names, storage = [f"n{number}" for number in range(5)], site.cluster.storage
    await site.api.create(objects.storage_class("manual", "kubernetes.io/no-provisioner"))
    for name in names:
        node = merged(draw.node(random, name), {"metadata": {"labels": {csi.NODE_KEY: name}}})
        await storage.add_node(name, node, HDD=random.choice([50, 100]) * GIB)
        await storage.add_disk_node(name, HDD=[50 * GIB] * random.randint(1, 2))
        await site.csi.publish_pool([name], random.choice([40, 100]) * GIB)
        for disk in range(random.randint(0, 2)):
            await site.api.create(static_volume(f"{name}-{disk}", name, random.choice([20, 50])))
    return names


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
    pod, count = draw.pod(random, name, *traits, app=name, about=name), random.randint(1, 4)
    if random.random() < 0.3:
        del pod["spec"]["containers"][0]["resources"]
    if kind == "StatefulSet":
        claims = [
            objects.claim(
                f"data{at}", random.choice(["15Gi", "30Gi", "45Gi"]), random.choice(CLASSES)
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
        return with_image(merged(raw, {"metadata": {"name": "again"}}))
    larger = {"resources": {"requests": {"cpu": random.choice(["1", "3"])}}}
    raw = with_image(raw, **random.choice([{}, larger]))
    if raw["kind"] == "StatefulSet":
        raw["spec"]["replicas"] += random.choice([0, 0, 1])
    return raw


async def mishap(random, site, nodes):
    """A node is cordoned, or dies and has its pods evicted."""
    node = random.choice(nodes)
    if random.random() < 0.5:
        await site.api.patch("Node", node, {"spec": {"unschedulable": True}})
        return
    taints = [
        {"key": "node.kubernetes.io/unreachable", "effect": effect}
        for effect in ("NoSchedule", "NoExecute")
    ]
    unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    await site.api.patch("Node", node, {"spec": {"taints": taints}})
    await site.api.patch("Node", f"{node}/status", {"status": unknown})
    space = site.spaces[-1]
    for pod in await site.api.items("Pod", space.name):
        if pod["spec"].get("nodeName") == node:
            await site.api.delete("Pod", pod["metadata"]["name"], space.name)
    await space.at_rest()


def against_fit(pods, running):
    sure = sum(bool(each["node"]) and not each["atRisk"] for each in pods)
    possible = sum(bool(each["node"]) or each["atRisk"] for each in pods)
    if not sure <= len(running) <= possible:
        yield f"{running} run, and we said {sure} to {possible}"


def against_pending(causes, refusals):
    if causes.keys() != refusals.keys():
        yield f"pending lists {causes}, and kube-scheduler refuses {refusals}"
    for pod, message in refusals.items():
        ours = ["refused", "enough free storage", "node affinity"]
        words = SCHEDULER_WORDS.get(causes.get(pod), ours)
        if causes.get(pod) == "unknown" or not any(each in message for each in words):
            yield f"pending says {causes.get(pod)} of {pod}, and kube-scheduler {message!r}"
