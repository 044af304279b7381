import re

import orjson
import pytest
import yaml

from extender.advice.doctor.wiring import departures
from extender.advice.installations import Serving
from extender.cli import sources
from extender.cli.settings import Settings
from extender.kube.access import TO_REVIEW, Permission
from extender.kube.fields import Fields
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from tests import overlays
from tests.support.kubectl import MANIFESTS, NAME, kubectl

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
    assert list(departures(Fields(config), version, names, Serving())) == []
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


def test_the_image_gets_the_tested_versions_and_nothing_of_the_demo():
    image, tested = (
        set((ROOT / name).read_text().splitlines())
        for name in ("requirements.txt", "requirements-dev.txt")
    )
    pins = {line.partition(" ")[0] for line in image}
    assert pins < {line.partition(" ")[0] for line in tested}
    assert all(re.fullmatch(r"[-\w]+==[\w.]+", pin) and "rattler" not in pin for pin in pins)
