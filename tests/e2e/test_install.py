"""The chart, installed by Helm and run by a stand-in kubelet."""

import re

import aiohttp
import pytest

from extender.sandbox import objects, scenes
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.provisioner import Provisioner
from tests.support.installed import DEPLOYMENT, NAMESPACE, site_with
from tests.support.kubectl import MANIFESTS, NAME
from tests.support.tools import HELM_3, HELM_4
from tests.support.waiting import eventually

ROUTE = "scheduling.extender/route"


@pytest.mark.parametrize("tls", [False, True])
async def test_what_the_chart_renders_places_the_demo_s_pods_and_doctor_passes(site, tls):
    if tls:
        site.helm("install", "--set=tls.enabled=true")
    else:
        readme = (MANIFESTS.parent / "README.md").read_text().replace("\\\n", "")
        await site.follow({"fix": re.search(r"^helm install .*", readme, re.MULTILINE)[0]})
    pod = await site.start_pod()
    async with Provisioner(site.api).running() as storage:
        rows = [row async for row in scenes.play(site.api, storage)]
    assert (len(rows), [row for row in rows if not row.right]) == (13, [])
    # The demo marks a volume as migrating, and has no migration to go with it.
    migration = objects.new("LocalVolumeMigrate", "m", spec={"volumeName": "volume-moving"})
    await site.api.create(migration)
    assert await site.doctor() == {}
    assert "forbidden" not in "".join(each.log.read_text() for each in pod.processes.values())

    if tls:
        async with aiohttp.ClientSession() as stranger:
            with pytest.raises(aiohttp.ClientError):
                await stranger.post(f"https://127.0.0.1:{pod.ports[8888]}/bind", ssl=False)


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
async def test_an_upgrade_restarts_only_for_a_change_and_uninstall_leaves_nothing(site, package):
    def state():
        template = site.get("deployment", DEPLOYMENT)["spec"]["template"]
        return template, site.get("secret", DEPLOYMENT)["data"]

    def left():
        kinds = (
            "deploy,rs,pod,cm,secret,sa,quota,pdb,role,rolebinding,clusterrole,clusterrolebinding"
        )
        found = site.get(kinds, "-A", "-l", f"app.kubernetes.io/name={NAME}")["items"]
        return {each["metadata"].get("namespace") for each in found}

    site.helm("install", "--set=tls.enabled=true", package=package)
    template, keys = state()
    site.helm("upgrade", "--reuse-values", package=package)
    assert state() == (template, keys)
    site.helm("upgrade", "--reuse-values", "--set=settings.headroom=10%", package=package)
    assert [old == new for old, new in zip((template, keys), state(), strict=True)] == [False, True]
    higher = ("--reuse-values", "--set=localDataPriority.value=7")
    assert "cannot change" in site.helm("upgrade", *higher, package=package, fails=True)

    site.helm("install", namespace="elsewhere", package=package)
    await site.follow({"fix": "kubectl apply -k manifests"})
    assert left() == {NAMESPACE, "elsewhere", NAME, "kube-system", None}
    await site.follow({"fix": "kubectl delete -k manifests --wait=false"})
    for namespace in (NAMESPACE, "elsewhere"):
        site.helm("uninstall", namespace=namespace, package=package)
    await eventually(lambda: not left(), "everything of ours to go")
    # Workloads may still name the class, and the next installation takes it over.
    assert site.get("priorityclass", f"{DEPLOYMENT}-{NAMESPACE}-local-data")["value"] == 100_000
    site.helm("install", package=package)


async def test_routing_is_refused_where_the_cluster_lacks_the_api(site):
    assert "keep HwameiStor's webhook" in site.helm(
        "install", "--set=routing.enabled=true", fails=True
    )


async def test_routing_sends_us_the_pods_that_have_no_other_scheduler(programs, tmp_path):
    if ControlPlane(programs, tmp_path).version < (1, 34):
        pytest.skip("MutatingAdmissionPolicy is not yet beta")
    api_flags = [
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    ]
    async with site_with(programs, tmp_path, *api_flags) as site:

        async def scheduler_of(namespace, labels=None, name=None):
            pod = objects.pod("p", labels=labels, schedulerName=name)
            pod["metadata"]["namespace"] = namespace
            path = f"/api/v1/namespaces/{namespace}/pods"
            return (await site.api.call("POST", path, pod, dryRun="All"))["spec"]["schedulerName"]

        async def routed_are(expected):
            given = [await scheduler_of("shop"), await scheduler_of("default", {ROUTE: "true"})]
            return given == [expected] * 2

        site.helm("install", "--set=routing.enabled=true")
        site.kubectl("create", "namespace", "shop")
        site.kubectl("label", "namespace", "shop", "kube-system", NAMESPACE, f"{ROUTE}=true")
        await eventually(lambda: routed_are("hwameistor-scheduler"), "the policy to be in force")
        assert await scheduler_of("shop", name="volcano") == "volcano"
        for namespace, labels in [
            ("default", None),
            ("kube-system", None),
            ("shop", {ROUTE: "false"}),
            (NAMESPACE, {"app.kubernetes.io/name": NAME}),
        ]:
            assert await scheduler_of(namespace, labels) == "default-scheduler"
        site.helm("uninstall")
        await eventually(lambda: routed_are("default-scheduler"), "the policy to go")
