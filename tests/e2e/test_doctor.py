"""Wrong installations: doctor names the cause, and its command is the cure."""

import orjson
import pytest
import yaml

from extender import __version__
from extender.advice.doctor import running
from extender.advice.inspection import Inspection, Progress
from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.kube.client import connect
from extender.pods.scheduling.assembly import assemble
from extender.sandbox import objects
from extender.sandbox.control_plane import shipped_scheduler_config
from tests.support.doctor import report
from tests.support.installed import DEPLOYMENT, FILES, NAMESPACE
from tests.support.kubectl import NAME
from tests.support.kubelet import RunningPod, container_status, first_pod
from tests.support.waiting import eventually

HAMI = {"urlPrefix": "https://127.0.0.1:443", "filterVerb": "filter", "bindVerb": "bind"}
LEFTOVER = {"filter": {"enabled": [{"name": "hwameistor-scheduler-plugin"}]}}


async def the_failure(site, check, words):
    found = await site.doctor()
    assert list(found) == [check], found
    (finding,) = found[check]
    assert (finding["level"], words in finding["message"]) == ("failure", True), finding
    return finding


async def cured(site, check, words):
    await site.follow(await the_failure(site, check, words))
    assert await site.doctor() == {}


def edit_file(site, name, change):
    """Edits the Deployment, as `kubectl edit` would."""
    template = site.get("deployment", DEPLOYMENT)["spec"]["template"]
    content = yaml.safe_load(template["metadata"]["annotations"][FILES + name])
    change(content)
    metadata = {"annotations": {FILES + name: orjson.dumps(content).decode()}}
    patch = orjson.dumps({"spec": {"template": {"metadata": metadata}}}).decode()
    site.kubectl("patch", "deployment", DEPLOYMENT, "-p", patch)


async def test_it_fails_until_a_pod_is_ready(site):
    (missing,) = (await site.doctor())["installation"]
    assert "no Deployment in any namespace runs the extender" in missing["message"]
    await site.follow(missing)
    pod = await first_pod(site.plane, site.api, NAMESPACE)
    await the_failure(site, "installation", f"{NAMESPACE}/{DEPLOYMENT} has no ready pod")

    state = {"waiting": {"reason": "ImagePullBackOff"}}
    await pod.report(containerStatuses=[container_status("extender", state=state)])
    await the_failure(site, "installation", "container extender waits: ImagePullBackOff")
    await site.start_pod(pod)
    assert await site.doctor() == {}

    site.kubectl("scale", f"deployment/{DEPLOYMENT}", "--replicas=0")
    await site.follow(await the_failure(site, "installation", "it is scaled to 0"))
    assert site.get("deployment", DEPLOYMENT)["spec"]["replicas"] == 2


async def test_new_manifests_with_the_old_image_are_a_mismatch_whatever_its_tag(site):
    async def first_finding():
        return (await site.doctor())["installation"][0]

    site.helm("install", "--set=image.tag=0.1.0,replicas=1")
    finding = await first_finding()
    assert f"are {__version__}, but its image {NAME}:0.1.0 is 0.1.0" in finding["message"]
    assert finding["level"] == "failure"
    await site.follow(finding)
    assert "mismatch" not in (await first_finding())["message"]

    async def pod_of_this_version():
        pods = await site.api.items("Pod", NAMESPACE)
        return [
            each for each in pods if each["spec"]["containers"][0]["image"].endswith(__version__)
        ]

    (declared,) = await eventually(pod_of_this_version)
    said = {"terminated": {"exitCode": 0, "message": "0.1.0\n"}}
    status = container_status("prepare", state=said)
    await RunningPod(site.plane, site.api, declared).report(initContainerStatuses=[status])
    assert f"{NAME}:{__version__} is 0.1.0" in (await first_finding())["message"]


async def test_it_says_why_no_pod_can_be_made(site):
    site.helm("install", "--set=replicas=0")
    site.kubectl("delete", "resourcequota", DEPLOYMENT)
    site.kubectl("scale", f"deployment/{DEPLOYMENT}", "--replicas=1")
    await eventually(lambda: "ReplicaFailure" in str(site.get("deployment", DEPLOYMENT)))
    await the_failure(site, "installation", "insufficient quota to match these scopes")


async def test_what_was_changed_by_hand_is_named_and_put_back(site):
    site.helm("install")
    pod = await site.start_pod()
    site.kubectl("rollout", "pause", f"deployment/{DEPLOYMENT}")  # No other pod would be started.
    major, minor = site.plane.version
    image = f"kube-scheduler=registry.k8s.io/kube-scheduler:v{major}.{minor + 1}.0"
    site.kubectl("set", "image", f"deployment/{DEPLOYMENT}", image)
    (skew,) = (await site.doctor())["installation"]
    assert ("version skew" in skew["message"], skew["level"]) == (True, "failure")
    await site.follow(skew)
    assert await site.doctor() == {}

    file, check = "scheduler-config.yaml", "scheduler configuration"
    edit_file(site, file, lambda config: config["extenders"].append(HAMI))
    await cured(site, check, "should have a bindVerb")
    edit_file(site, file, lambda config: config["profiles"][0].update(plugins=LEFTOVER))
    await cured(site, check, "hwameistor-scheduler-plugin should be removed")
    edit_file(site, file, lambda config: config.update(extenders=[HAMI]))
    await cured(site, check, "extenders should include ours")
    edit_file(site, "settings.yaml", lambda settings: settings.update(listen="127.0.0.1:9999"))
    await cured(site, check, "urlPrefix should be http://127.0.0.1:9999")
    edit_file(site, "settings.yaml", lambda settings: settings.update(headroom="lots"))
    await the_failure(site, "installation", "cannot start")
    edit_file(site, "settings.yaml", lambda settings: settings.pop("headroom"))
    site.kubectl("delete", "clusterrolebinding", f"{DEPLOYMENT}-{NAMESPACE}-scheduler")
    await site.follow((await site.doctor())["permissions"][0])
    assert await site.doctor() == {}

    pod.stop()
    lapsed = {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}
    await site.api.patch("Lease", "kube-placement-extender", lapsed, "kube-system")
    await the_failure(site, "installation", "no scheduler holds the Lease")


@pytest.mark.parametrize(
    ("value", "words"),
    [("lease.name=other", "can overfill a node"), ("schedulerNames={other}", "share the Lease")],
)
async def test_two_installations_that_get_in_each_other_s_way(site, value, words):
    site.helm("install")
    site.helm("install", f"--set={value}", namespace="other")
    assert words in (await site.doctor())["installation"][0]["message"]


async def test_what_it_may_not_see_is_unchecked(site):
    site.helm("install")
    token = site.kubectl("create", "token", DEPLOYMENT).strip()
    limited = site.plane.write_kubeconfig(site.plane.folder / "limited", token=token)
    checks = await report(site.run, f"--kubeconfig={limited}")
    unseen = ["installation", "permissions", "scheduler configuration", "old schedulers"]
    assert [checks[name]["result"] for name in unseen] == ["unchecked"] * 4
    assert checks["storage classes"]["result"] == "ok"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda config: config["extenders"].append({**HAMI, "urlPrefix": "http://127.0.0.1:1"}),
        lambda config: config["profiles"][0].update(plugins=LEFTOVER),
    ],
)
async def test_a_file_fails_if_the_real_kube_scheduler_exits_on_it(cluster, run, tmp_path, spoil):
    config = shipped_scheduler_config()
    spoil(config)
    file = tmp_path / "config.json"
    file.write_bytes(orjson.dumps(config))
    checks = await report(run, f"--scheduler-config={file}")
    assert "does not start" in str(checks["scheduler configuration"]["findings"])
    assert checks["scheduler configuration"]["result"] == "failure"
    await cluster.start(adjust=spoil)
    assert await eventually(cluster.scheduler.exit_status, "kube-scheduler to exit") == 1


async def test_pods_that_no_scheduler_has_looked_at_are_a_failure(cluster, monkeypatch):
    async def messages():
        async with connect(cluster.plane.kubeconfig) as client:
            service = assemble(client, options_of(Settings()))
            inspection = Inspection(client, "default", service, Progress())
            await inspection.fill()
            return [each.message async for each in running.waiting_pods(inspection)]

    gates = [{"name": "example.com/gate"}]
    await cluster.api.create(
        objects.pod("ours"),
        objects.pod("gated", schedulingGates=gates),
        objects.pod("theirs", schedulerName="volcano"),
    )
    assert await messages() == []
    monkeypatch.setattr(running, "PATIENCE", 1)
    (message,) = await eventually(messages)
    assert message.startswith("no scheduler has looked at default/ours for")
