"""What fit says of a release, against what the real controllers and scheduler then do with it.

The cases of a test run side by side, each in its own namespace and on its own nodes.
"""

import asyncio

import pytest

from extender.errors import CommandError
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.controllers import operated
from tests.support.gates import with_newer_gates
from tests.support.kubectl import kubectl
from tests.support.random_clusters import HOST, PREFERRED, REQUIRED, ZONE
from tests.support.random_releases import controller, static_volume, with_image
from tests.support.waiting import eventually


class Case:
    def __init__(self, site, space):
        self.site, self.api, self.space = site, site.api, space

    async def nodes(self, count=3, cpu="4", gib=100):
        names = [f"{self.space.name}-{at}" for at in range(count)]
        for name in names:
            labels = {"case": self.space.name, ZONE: name, csi.NODE_KEY: name}
            node = objects.node(name, cpu, labels)
            await self.site.cluster.storage.add_node(name, node, HDD=gib * GIB)
        return names

    def pod(self, *claims, name="p", **spec):
        return objects.pod(name, *claims, nodeSelector={"case": self.space.name}, **spec)

    async def agree(self, *release, run, cause=None, version="1"):
        answer = await self.space.fit(*release)
        pods = answer.json["pods"]
        running = await self.space.apply(*release, version=version, expected=run)
        assert (sum(bool(each["node"]) for each in pods), len(running)) == (run, run), answer.text
        causes = [each["causes"][0]["rule"] for each in pods if not each["node"]]
        # A DaemonSet takes its nodes in any order, so the pod that holds it up may be listed last.
        first = min(causes, key=lambda rule: rule == "rollout", default=None)
        assert (answer.status, first) == (int(bool(cause)), cause), answer.text
        return answer.json


async def side_by_side(cluster, *cases):
    async with operated(cluster) as site:
        prepared = [Case(site, await site.namespace()) for _ in cases]
        calls = (case(each) for case, each in zip(cases, prepared, strict=True))
        results = await asyncio.gather(*calls, return_exceptions=True)
    if failures := [each for each in results if each]:
        raise ExceptionGroup("cases failed", failures)


def apart(key=HOST, **labels):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": key}
    return {"podAntiAffinity": {REQUIRED: [term]}}


def quota(**hard):
    return objects.new("ResourceQuota", "quota", spec={"hard": hard})


async def under_a_quota(case):
    await case.nodes()
    await case.space.kubectl_apply(quota(**{"requests.storage": "15Gi"}))
    await case.space.quotas_counted()
    database = controller("StatefulSet", "db", case.pod(), objects.claim("d", "10Gi"), replicas=3)
    await case.agree(database, run=1, cause="quota")


async def a_quota_leaves_no_room_to_surge(case):
    await case.nodes()
    await case.space.kubectl_apply(quota(pods="2"))
    await case.space.quotas_counted()
    web = controller("Deployment", "web", case.pod(), replicas=2)
    await case.agree(web, run=2)
    await case.agree(with_image(web), run=0, cause="quota", version="2")


async def the_release_drops_a_limit_from_its_quota(case):
    await case.nodes(1)
    await case.space.kubectl_apply(quota(pods="9", **{"requests.storage": "1Gi"}))
    await case.space.quotas_counted()
    database = controller("StatefulSet", "db", case.pod(), objects.claim("d", "10Gi"))
    await case.agree(quota(pods="9"), database, run=1)


async def under_a_limit_range(case, brought=False):
    await case.nodes()
    limits = {"limits": [{"type": "Container", "default": {"cpu": "3"}}]}
    release = [objects.new("LimitRange", "range", spec=limits)]
    if not brought:
        await case.space.kubectl_apply(release.pop())
    pod = case.pod(containers=[{"name": "c"}])
    await case.agree(*release, controller("Deployment", "w", pod, replicas=5), run=3, cause="cpu")


async def with_its_own_limit_range(case):
    await under_a_limit_range(case, brought=True)


async def under_pod_security(case):
    await case.nodes(1)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await case.api.patch("Namespace", case.space.name, {"metadata": {"labels": labels}})
    await case.agree(controller("Deployment", "w", case.pod()), run=0, cause="admission")


async def files_that_kubectl_refuses(case):
    web = controller("Deployment", "w", case.pod())
    for words, raw in {
        "spec.replica": merged(web, {"spec": {"replica": 3}}),
        "volumeClaimTemplates": merged(web, {"spec": {"template": {"volumeClaimTemplates": []}}}),
        "apps/v1beta1": web | {"apiVersion": "apps/v1beta1"},
    }.items():
        with pytest.raises(CommandError, match=words):
            await case.space.fit(raw)
        with pytest.raises(AssertionError, match=words):
            await case.space.kubectl_apply(raw)


async def without_the_right_to_a_dry_run(case):
    await case.nodes(1)
    web, reader = controller("Deployment", "w", case.pod()), case.space.plane.their_kubeconfig
    answer = await case.space.fit(web, kubeconfig=reader)
    assert (answer.status, answer.json["fits"]) == (3, False)
    assert "you may not dry-run deployments" in answer.text
    assert (await case.space.fit(web)).status == 0
    assert not await case.api.items("Deployment", case.space.name)


async def test_validation_and_admission(cluster):
    await side_by_side(
        cluster,
        under_a_quota,
        a_quota_leaves_no_room_to_surge,
        the_release_drops_a_limit_from_its_quota,
        under_a_limit_range,
        with_its_own_limit_range,
        under_pod_security,
        files_that_kubectl_refuses,
        without_the_right_to_a_dry_run,
    )


async def a_surge_pod_has_no_node(case):
    await case.nodes()
    gateway = controller("Deployment", "gw", case.pod(affinity=apart(app="gw")), replicas=3)
    await case.agree(gateway, run=3)
    await case.agree(gateway, run=3)
    await case.agree(with_image(gateway), run=0, cause="pod-affinity", version="2")
    one_by_one = {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
    await case.agree(merged(with_image(gateway), {"spec": one_by_one}), run=3, version="2")


async def a_daemon_set_surges_onto_its_own_port(case):
    await case.nodes(2)
    containers = [{"name": "c", "ports": [{"containerPort": 80, "hostPort": 80}]}]
    agent = controller("DaemonSet", "agent", case.pod(containers=containers))
    await case.agree(agent, run=2)
    await case.agree(with_image(agent), run=2, version="2")
    surging = {"updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}
    third = merged(with_image(agent, "app:3"), {"spec": surging})
    await case.agree(third, run=0, cause="ports", version="3")


async def a_parallel_set_takes_the_disk_of_an_ordered_one(case):
    first, second, third = await case.nodes()
    disks = [(first, 10), (second, 10), (third, 50)]
    await case.api.create(*(static_volume(node, node, gib) for node, gib in disks))
    large = f"{case.space.name}-large"
    await case.api.create(static_volume(large, first, 50))
    await case.api.create(static_volume(f"{second}-large", second, 50))
    pod = case.pod(affinity=apart(ZONE, app="pg"))
    # Kafka prefers the third zone, whose only disk Postgres needs.
    there = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [third]}]}
    prefers = {"nodeAffinity": {PREFERRED: [{"weight": 100, "preference": there}]}}
    postgres = controller(
        "StatefulSet", "pg", pod, objects.claim("d", "10Gi", "manual"), replicas=3
    )
    kafka = controller(
        *("StatefulSet", "kafka", case.pod(affinity=prefers), objects.claim("d", "50Gi", "manual")),
        replicas=2,
        podManagementPolicy="Parallel",
    )
    answer = await case.space.fit(postgres, kafka)
    at_risk = [each["pod"].partition("/")[2] for each in answer.json["pods"] if each["atRisk"]]
    assert (answer.status, "pg-2" in at_risk) == (1, True), answer.text
    # Of the orders that can happen, this is the one in which Kafka is first.
    await case.space.apply(kafka, expected=2)
    assert sorted(await case.space.apply(postgres, kafka, expected=4)) == [
        "kafka-0",
        "kafka-1",
        "pg-0",
        "pg-1",
    ]


async def a_job_keeps_its_pods_apart(case):
    await case.nodes()
    job = controller("Job", "j", case.pod(affinity=apart(**{"job-name": "j"})), parallelism=5)
    await case.agree(job, run=3, cause="pod-affinity")


async def a_neighbour_was_resized_in_place(case):
    (node,) = await case.nodes(1)
    await case.space.apply(case.pod(name="shrinking", cpu="1", nodeName=node))
    held = {"resources": {"requests": {"cpu": "3"}}, "allocatedResources": {"cpu": "3"}}
    container = {"name": "main", "image": "x", "imageID": "", "ready": True, "restartCount": 0}
    status = {"status": {"containerStatuses": [container | held]}}
    await case.api.patch("Pod", "shrinking/status", status, case.space.name)
    await case.agree(
        controller("Deployment", "w", case.pod(cpu="1"), replicas=3), run=1, cause="cpu"
    )


async def test_orders_and_update_strategies(cluster):
    await cluster.api.create(objects.storage_class("manual", "kubernetes.io/no-provisioner"))
    await side_by_side(
        cluster,
        a_surge_pod_has_no_node,
        a_daemon_set_surges_onto_its_own_port,
        a_parallel_set_takes_the_disk_of_an_ordered_one,
        a_job_keeps_its_pods_apart,
        *[a_neighbour_was_resized_in_place] * (cluster.plane.version >= (1, 33)),
    )


async def a_claim_grows(case):
    await case.nodes(gib=200)
    await case.api.create(
        objects.storage_class("grows", replicaNumber="2") | {"allowVolumeExpansion": True}
    )
    pod = controller("Deployment", "w", case.pod("data"))
    said = await case.agree(objects.claim("data", "60Gi", "grows"), pod, run=1)
    assert len(set(said["pods"][0]["volumes"][0]["nodes"])) == 2
    assert (await case.space.fit(objects.claim("data", "190Gi", "grows"), pod)).status == 0
    answer = await case.space.fit(objects.claim("data", "900Gi", "grows"), pod)
    assert answer.status == 1
    assert "it needs 840Gi more" in answer.json["claims"][0]["reason"]


async def a_published_pool_has_room_for_one_expansion(case):
    (node,) = await case.nodes(1)
    await case.api.create(csi.csi_class("lvm-grows") | {"allowVolumeExpansion": True})
    pool = await case.site.csi.publish_pool([node], 200 * GIB, ["lvm-grows"])
    web = controller("Deployment", "w", case.pod("data"))

    def claim(gib, name="data"):
        return objects.claim(name, gib * GIB, "lvm-grows")

    async def expansion_ends():
        status = (await case.api.get("PersistentVolumeClaim", "data", case.space.name))["status"]
        return status.get("conditions")

    await case.agree(claim(60), web, run=1)
    await case.agree(claim(130), web, run=1)
    await eventually(lambda: pool.free == 70 * GIB, "the volume to grow")
    answer = await case.space.fit(claim(900), web)
    assert (answer.status, len(answer.json["claims"])) == (1, 1)
    await case.space.kubectl_apply(claim(900))
    await eventually(expansion_ends, "the resizer to give up")
    checks = {each["name"]: each for each in (await case.space.ask("doctor")).json["checks"]}
    (finding,) = (f for f in checks["expansions"]["findings"] if case.space.name in f["message"])
    assert (finding["level"], pool.free) == ("failure", 70 * GIB)
    assert "cannot grow from 130Gi to 900Gi" in finding["message"]


async def an_expansion_takes_the_room_of_a_new_claim(case):
    await case.nodes(1, gib=200)
    await case.api.create(objects.storage_class("hdd-grows") | {"allowVolumeExpansion": True})
    web = controller("Deployment", "w", case.pod("data"))
    await case.agree(objects.claim("data", "60Gi", "hdd-grows"), web, run=1)
    database = controller("StatefulSet", "db", case.pod(), objects.claim("d", "50Gi"))
    release = objects.claim("data", "190Gi", "hdd-grows"), web, database
    assert (await case.space.fit(web, database)).status == 0
    said = (await case.space.fit(*release)).json["pods"]
    await case.space.kubectl_apply(release[0])
    volume = (await case.api.get("PersistentVolumeClaim", "data", case.space.name))["spec"]
    larger = {"spec": {"requiredCapacityBytes": 190 * GIB}}
    await case.api.patch("LocalVolume", volume["volumeName"], larger)  # As its resizer would.
    assert len(await case.space.apply(*release, expected=1)) == 1
    assert [each["causes"][0]["rule"] for each in said if not each["node"]] == ["capacity"]


async def a_class_allows_no_expansion(case):
    await case.nodes(1)
    web = controller("Deployment", "w", case.pod("data"))
    await case.agree(objects.claim("data", "1Gi"), web, run=1)
    with pytest.raises(CommandError, match="support resize"):
        await case.space.fit(objects.claim("data", "2Gi"), web)
    with pytest.raises(AssertionError, match="support resize"):
        await case.space.kubectl_apply(objects.claim("data", "2Gi"))


async def a_class_binds_at_once(case, gib=500, run=0, cause="capacity", picky=False):
    name, (small, large) = case.space.name, await case.nodes(2)
    case.site.csi.immediate[name] = [
        await case.site.csi.publish_pool([node], size * GIB)
        for node, size in ((small, 90), (large, 100))
    ]
    allowed = [{"matchLabelExpressions": [{"key": csi.NODE_KEY, "values": [small, large]}]}]
    at_once = {"volumeBindingMode": "Immediate", "allowedTopologies": allowed}
    await case.api.create(csi.csi_class(name) | at_once)
    pod = merged(case.pod("data"), {"spec": {"nodeSelector": {HOST: small} if picky else {}}})
    release = objects.claim("data", gib * GIB, name), controller("Deployment", "w", pod)
    await case.agree(*release, run=run, cause=cause)


async def an_immediate_volume_has_room(case):
    await a_class_binds_at_once(case, 50, run=1, cause=None)


async def an_immediate_volume_is_made_away_from_its_pod(case):
    await a_class_binds_at_once(case, 50, cause="immediate", picky=True)


async def the_file_brings_its_class(case):
    (node,) = await case.nodes(1)
    pool = await case.site.csi.publish_pool([node], 100 * GIB)
    own = csi.csi_class("shop-xfs", **{"csi.storage.k8s.io/fstype": "xfs"})
    claim = objects.claim("d", "40Gi", "shop-xfs")
    database = controller("StatefulSet", "db", case.pod(), claim, replicas=3)
    said = (await case.space.fit(own, database)).json["pods"]
    await case.space.kubectl_apply(own)
    await case.site.csi.publish_pool([node], pool.total, ["shop-xfs"])  # As the driver now would.
    assert len(await case.space.apply(database, expected=2)) == 2
    assert [each["node"] for each in said] == [node, node, None]


async def a_pod_names_its_node(case):
    (node,) = await case.nodes(1)
    web = controller("Deployment", "w", case.pod("data", nodeName=node))
    await case.agree(objects.claim("data", "1Gi"), web, run=0, cause="node-name")


async def the_default_class_has_the_beta_annotation(case):
    await case.nodes(gib=10)
    beta = {"annotations": {"storageclass.beta.kubernetes.io/is-default-class": "true"}}
    await case.api.create(
        merged(objects.storage_class("a-default", replicaNumber="2"), {"metadata": beta}),
    )
    claim = objects.claim("d", "10Gi", None)
    database = controller("StatefulSet", "db", case.pod(), claim)
    said = await case.agree(database, run=1)
    assert len(said["pods"][0]["volumes"][0]["nodes"]) == 2
    await two_default_classes_are_of_one_age(case)


async def two_default_classes_are_of_one_age(case):
    """Only one of them has room. A default class is the whole cluster's, so this runs in turn."""
    await case.api.delete("StorageClass", "a-default")
    default = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    classes = [objects.storage_class("tie-a", poolClass="SSD"), objects.storage_class("tie-b")]
    classes = [merged(each, {"metadata": default}) for each in classes]

    async def tied():
        created = [await case.api.create(each) for each in classes]
        if len({each["metadata"]["creationTimestamp"] for each in created}) == 1:
            return True
        for each in created:
            await case.api.delete("StorageClass", each["metadata"]["name"])
        return False

    await eventually(tied, "two classes to be created within one second")
    other = controller("StatefulSet", "other", case.pod(), objects.claim("d", "1Gi", None))
    # With a class in the file, the choice is ours to predict. Without, a dry run shows it.
    said = [await case.space.fit(*brought, other) for brought in ([], classes[1:])]
    assert [each.json["pods"][0]["causes"][0]["rule"] for each in said] == ["pool", "pool"]
    assert "other-0" not in await case.space.apply(other)
    claim = await case.api.get("PersistentVolumeClaim", "d-other-0", case.space.name)
    assert claim["spec"]["storageClassName"] == "tie-a"


async def two_claims_match_one_static_volume(case):
    (node,) = await case.nodes(1)
    await case.api.create(static_volume(node, node, 50))
    claims = [objects.claim(name, "10Gi", "manual") for name in ("data", "wal")]
    await case.agree(controller("StatefulSet", "db", case.pod(), *claims), run=0, cause="binding")


async def test_classes_and_claims(cluster):
    await cluster.api.create(objects.storage_class("manual", "kubernetes.io/no-provisioner"))
    await side_by_side(
        cluster,
        a_claim_grows,
        a_published_pool_has_room_for_one_expansion,
        an_expansion_takes_the_room_of_a_new_claim,
        a_class_allows_no_expansion,
        a_class_binds_at_once,
        an_immediate_volume_has_room,
        an_immediate_volume_is_made_away_from_its_pod,
        the_file_brings_its_class,
        a_pod_names_its_node,
        the_default_class_has_the_beta_annotation,
        two_claims_match_one_static_volume,
    )


async def a_device_class_serves_the_gpus(case):
    (node,) = await case.nodes(1)
    head = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": "gpu"}}
    selector = {"cel": {"expression": 'device.driver == "gpu.example.com"'}}
    served = {"extendedResourceName": "example.com/gpu", "selectors": [selector]}
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    devices = {"driver": "gpu.example.com", "nodeName": node, "pool": pool}
    devices["devices"] = [{"name": "one"}, {"name": "two"}]
    await case.space.kubectl_apply(
        head | {"kind": "DeviceClass", "spec": served},
        head | {"kind": "ResourceSlice", "spec": devices},
    )
    containers = [{"name": "c", "resources": {"limits": {"example.com/gpu": "1"}}}]
    training = controller("StatefulSet", "t", case.pod(containers=containers), replicas=3)
    try:
        await case.agree(training, run=2, cause="resources")
    finally:
        kubectl(case.space.plane, "delete", "deviceclass/gpu", "resourceslice/gpu")


@with_newer_gates
async def test_devices(cluster):
    await side_by_side(cluster, a_device_class_serves_the_gpus)
