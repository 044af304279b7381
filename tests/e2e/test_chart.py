"""What the chart renders."""

import re
import subprocess

import orjson
import pytest
import yaml

from extender import __version__
from extender.advice.doctor import plugins
from extender.cli import sources
from extender.cli.settings import Settings
from tests import overlays, settings_schema
from tests.support.installed import FILES
from tests.support.kubectl import MANIFESTS, NAME, kubectl
from tests.support.tools import CHART, HELM_3, HELM_4, documents, helm

ROOT = MANIFESTS.parent
EVERYTHING = [
    f"--set={value}.enabled=true"
    for value in ("tls", "serviceMonitor", "prometheusRule", "routing")
]


def rendered(*flags, version="1.34.3"):
    text = helm("template", "placement", CHART, f"--kube-version={version}", *flags)
    return {each["kind"]: each for each in documents(text)}


def files_in(deployment):
    annotations = deployment["spec"]["template"]["metadata"]["annotations"]
    return {key.removeprefix(FILES): text for key, text in annotations.items() if FILES in key}


def file_in(found, name):
    return yaml.safe_load(files_in(found["Deployment"])[name])


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
@pytest.mark.parametrize("flags", [[], EVERYTHING])
def test_it_passes_helm_s_lint(package, flags):
    output = helm("lint", "--strict", "--kube-version=1.36.0", CHART, *flags, package=package)
    assert "0 chart(s) failed" in output


def comparable(text):
    """Without what tells one installation from another, or where each keeps its two files."""
    found, files = {}, {}
    for each in documents(text):
        metadata = each.pop("metadata")
        if each["kind"] == "ConfigMap":
            files |= each["data"]
            continue
        if each["kind"] == "Deployment":
            template = each["spec"]["template"]
            for name in files_in(each):
                files[name] = template["metadata"]["annotations"].pop(FILES + name)
            pod = template["spec"]
            pod["volumes"][0] = pod["volumes"][0]["name"]
            for container in (pod["initContainers"][0], pod["containers"][0]):
                container.setdefault("imagePullPolicy", "IfNotPresent")
        body = orjson.dumps(each).decode().replace('instance":"main"', f'instance":"{NAME}"')
        found[each["kind"], metadata.get("namespace"), metadata["name"]] = orjson.loads(body)
    return found | {name: documents(content) for name, content in files.items()}


@pytest.mark.parametrize("folder", ["", "overlays/before-1.33"])
def test_it_renders_the_plain_manifests(shared_plane, folder):
    plain = kubectl(shared_plane, "kustomize", MANIFESTS / folder)
    version = re.search(r"kube-scheduler:(v[\d.]+)", plain)[1]
    chart = helm("template", NAME, CHART, "-n", NAME, f"--kube-version={version}")
    expected = comparable(plain)
    del expected["Namespace", None, NAME]
    assert comparable(chart) == expected


def test_the_derived_files_are_up_to_date():
    for file, text in overlays.files().items():
        assert file.read_text() == text, "run `make overlays`"


def test_make_tags_the_image_as_the_chart_expects():
    pod = rendered()["Deployment"]["spec"]["template"]["spec"]
    images = {pod["initContainers"][0]["image"], pod["containers"][0]["image"]}
    assert images == {f"{NAME}:{__version__}"}
    command = subprocess.check_output(["make", "--dry-run", "image"], cwd=ROOT, text=True)
    assert f" {NAME}:{__version__} " in command


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == __version__


def test_no_setting_that_the_chart_writes_can_be_given_too():
    written = file_in(rendered("--set=tls.enabled=true"), "settings.yaml")
    assert written.keys() < settings_schema.DECIDED_BY_THE_CHART


def test_the_size_of_the_sample_is_a_value():
    found = rendered("--set=scheduler.percentageOfNodesToScore=1")
    assert file_in(found, "scheduler-config.yaml")["percentageOfNodesToScore"] == 1


def test_settings_from_a_values_file_reach_the_extender(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("settings: {maxWaitingPods: 2000000, headroom: 10%, failOpenRules: '*'}")
    file = files_in(rendered("-f", values)["Deployment"])["settings.yaml"]
    settings = sources.load(Settings, {}, {}, ("settings", file))
    assert (settings.max_waiting_pods, list(settings.fail_open_rules)) == (2_000_000, ["*"])


@pytest.mark.parametrize(
    ("cluster", "flags", "tag", "backoff"),
    [
        ("v1.32.4-gke.1200", [], "v1.32.4", 1),
        ("v1.33.1+k3s1", [], "v1.33.1", None),
        ("v1.34.3", [], "v1.34.3", None),
        ("v1.33.1", ["--set=scheduler.image.tag=v1.32.9"], "v1.32.9", 1),
    ],
)
def test_kube_scheduler_and_its_backoff_follow_the_cluster(cluster, flags, tag, backoff):
    found = rendered(*flags, version=cluster)
    _, scheduler = found["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert scheduler["image"] == f"registry.k8s.io/kube-scheduler:{tag}"
    assert file_in(found, "scheduler-config.yaml").get("podMaxBackoffSeconds") == backoff


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("scheduler.image.tag=v1.34.0", "places nothing on Kubernetes v1.33.1"),
        ("replica=3", "replica"),
        ("replicas=many", "replicas"),
        ("settings.hedroom=1Gi", "hedroom"),
        ("schedulerNames={default-scheduler}", "use routing.enabled"),
        ("lease.name=kube-scheduler", "would stop the cluster's own scheduler"),
        ("routing.enabled=true", "keep HwameiStor's webhook"),
    ],
)
def test_a_wrong_value_is_refused(value, words):
    flags = ["--kube-version=1.33.1", f"--set={value}"]
    assert words in helm("template", "placement", CHART, *flags, fails=True)


def test_prometheus_is_led_to_the_metrics_and_given_the_rules():
    found = rendered(*EVERYTHING, "--set=serviceMonitor.labels.release=kps", version="1.36.0")
    monitor, service = found["ServiceMonitor"], found["Service"]
    pod = found["Deployment"]["spec"]["template"]
    (port,), (endpoint,) = service["spec"]["ports"], monitor["spec"]["endpoints"]
    assert monitor["metadata"]["labels"]["release"] == "kps"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() < service["metadata"]["labels"].items()
    )
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert endpoint["port"] == port["name"]
    assert {"name": port["targetPort"], "containerPort": 8889} in pod["spec"]["containers"][0][
        "ports"
    ]
    rules = yaml.safe_load((MANIFESTS / "monitoring/alerts.yaml").read_text())
    assert found["PrometheusRule"]["spec"] == rules


def test_doctor_knows_the_plugins_of_the_real_kube_scheduler(shared_plane, tmp_path):
    file = tmp_path / "defaults.yaml"
    flags = [f"--kubeconfig={shared_plane.kubeconfig}", f"--write-config-to={file}"]
    program = shared_plane.programs / "kube-scheduler"
    subprocess.run([program, *flags, "--secure-port=0"], check=True, capture_output=True)
    enabled = yaml.safe_load(file.read_text())["profiles"][0]["plugins"]["multiPoint"]["enabled"]
    assert {plugins.lack_of(each["name"], shared_plane.version) for each in enabled} == {None}
