import re

import orjson
import pytest
import yaml

from extender.advice.doctor.wiring import misconfigurations
from extender.advice.installations import Serving
from extender.cli import sources
from extender.cli.settings import Settings
from extender.kube.access import TO_REVIEW, Permission
from extender.kube.fields import Fields
from extender.sandbox import csi, objects
from extender.sandbox.control_plane import shipped_scheduler_config
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from tests import overlays
from tests.support.gates import with_newer_gates
from tests.support.kubectl import MANIFESTS, NAME, kubectl
from tests.support.waiting import eventually

ROOT = MANIFESTS.parent


def rendered(plane, folder):
    documents = list(yaml.safe_load_all(kubectl(plane, "kustomize", folder)))
    return {each["kind"]: each for each in documents}


def test_the_extender_s_role_is_exactly_what_it_uses(shared_plane, world):
    granted = {
        Permission(verb, group, resource, name)
        for rule in rendered(shared_plane, MANIFESTS)["ClusterRole"]["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }
    needed = world.service.permissions() - {TO_REVIEW}
    assert granted == {each._replace(key=each.key.rpartition("/")[2]) for each in needed}


@pytest.mark.parametrize("overlay", ["", *overlays.NAMES])
def test_each_installation_is_accepted_and_consistent(shared_plane, overlay):
    folder = MANIFESTS / "overlays" / overlay if overlay else MANIFESTS
    kubectl(shared_plane, "apply", "--dry-run=server", "-k", folder)
    found = rendered(shared_plane, folder)
    template, files = found["Deployment"]["spec"]["template"], found["ConfigMap"]["data"]
    pod = orjson.dumps(
        objects.merged(objects.new("Pod", "p", **template), {"metadata": {"namespace": NAME}})
    )
    # As its controller would.
    usage = '{"status": {"hard": {"pods": "1G"}, "used": {"pods": "0"}}}'
    quota = ("resourcequota", NAME, "-n", NAME, "--subresource=status")
    kubectl(shared_plane, "patch", *quota, "--type=merge", "-p", usage)
    kubectl(shared_plane, "create", "--dry-run=server", "-f", "-", stdin=pod.decode())

    source = overlays.derived(overlay) if overlay else (ROOT / "scheduler-config.yaml").read_text()
    assert files["scheduler-config.yaml"] == source, "run `make overlays`"
    config = yaml.safe_load(source)
    extender, scheduler = template["spec"]["containers"]
    environment = {each["name"]: each["value"] for each in extender["env"]}
    settings = sources.load(Settings, {}, environment, ("settings", files["settings.yaml"]))
    lease = config["leaderElection"]
    assert settings.scheduler_names == [each["schedulerName"] for each in config["profiles"]]
    assert settings.lease == f"{lease['resourceNamespace']}/{lease['resourceName']}"
    assert found["Role"]["rules"][0]["resourceNames"] == [lease["resourceName"]]
    assert config["extenders"][0]["urlPrefix"] == f"http://{settings.listen}"
    assert scheduler["livenessProbe"]["httpGet"]["port"] == settings.probe_listen.port
    version = tuple(map(int, re.findall(r"\d+", scheduler["image"].rpartition(":")[2])[:2]))
    names = frozenset(settings.scheduler_names)
    assert list(misconfigurations(Fields(config), version, names, Serving())) == []
    off = {"score": {"disabled": [{"name": "VolumeBinding"}]}}
    assert all(profile["plugins"] == off for profile in config["profiles"])
    assert found["ConfigMap"]["immutable"], "or an edit would reach the pods that are running"
    selector = found["PodDisruptionBudget"]["spec"]["selector"]
    assert selector == found["Deployment"]["spec"]["selector"]
    assert (selector["matchLabels"]["app.kubernetes.io/instance"] == "canary") == (
        overlay == "canary"
    )


async def test_the_canary_s_configuration_places_its_own_pods(cluster):
    await cluster.add_nodes(3, 10)
    await cluster.storage.add_volume("data", GIB, ["n1"])
    profiles = yaml.safe_load(overlays.derived("canary"))["profiles"]
    await cluster.start(adjust=lambda config: config.update(profiles=profiles))
    await cluster.api.create(
        objects.pod("theirs"), objects.pod("p", "data", schedulerName="placement-canary")
    )
    assert await placed(cluster.api, "p") == "n1"
    assert await cluster.bound(1) == {"p": "n1"}


@with_newer_gates
@pytest.mark.parametrize(("shipped", "expected"), [(True, "tight"), (False, "roomy")])
async def test_our_profiles_turn_off_kube_scheduler_s_storage_score(cluster, shipped, expected):
    """With our own score out of the way, only that score would outweigh the free CPU."""

    def adjust(config):
        del config["extenders"][0]["prioritizeVerb"]
        for profile in [] if shipped else config["profiles"]:
            del profile["plugins"]

    await cluster.api.create(csi.csi_driver(), csi.csi_class())
    for name, cpu, gib in [("tight", "64", 20), ("roomy", "16", 1000)]:
        labels = {csi.NODE_KEY: name}
        node = objects.node(name, cpu, labels=labels)
        await cluster.api.create(node, csi.figure(name, "lvm", labels, gib * GIB))
    await cluster.start(adjust=adjust)
    containers = [{"name": "c", "image": "c", "resources": {"requests": {"cpu": "2"}}}]
    for profile in shipped_scheduler_config()["profiles"]:
        name = profile["schedulerName"]
        claim = objects.merged(objects.claim(name, "9Gi"), {"spec": {"storageClassName": "lvm"}})
        pod = objects.pod(name, name, schedulerName=name, containers=containers)
        await cluster.api.create(claim, pod)

        async def selected(name=name):
            return (await cluster.annotations())[name].get(objects.SELECTED_NODE)

        assert await eventually(selected, "a node to be selected") == expected


def test_the_image_gets_the_tested_versions_and_nothing_of_the_demo():
    image, tested = (
        set((ROOT / name).read_text().splitlines())
        for name in ("requirements.txt", "requirements-dev.txt")
    )
    pins = {line.partition(" ")[0] for line in image}
    assert pins < {line.partition(" ")[0] for line in tested}
    assert all(re.fullmatch(r"[-\w]+==[\w.]+", pin) and "rattler" not in pin for pin in pins)
