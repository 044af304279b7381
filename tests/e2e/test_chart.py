"""What the chart renders."""

import re
import shutil
import subprocess

import orjson
import pytest
import yaml

from extender import __version__
from extender.advice.doctor import plugins
from extender.cli import sources
from extender.cli.settings import Settings
from extender.errors import CommandError
from tests import overlays, settings_schema
from tests.support.installed import FILES
from tests.support.kubectl import MANIFESTS, NAME, kubectl
from tests.support.tools import CHART, HELM_3, HELM_4, documents, helm

ROOT = MANIFESTS.parent
EVERYTHING = [
    f"--set={value}.enabled=true"
    for value in ("tls", "serviceMonitor", "prometheusRule", "routing")
]


def rendered(*flags, version="1.34.3", chart=CHART, package=HELM_4):
    words = ("template", "placement", chart, f"--kube-version={version}", *flags)
    text = helm(*words, package=package)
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


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
def test_each_installation_has_its_own_priority_class(tmp_path, package):
    def priority(*flags):
        found = rendered(*flags, package=package).get("PriorityClass")
        return found and (found["metadata"]["name"], found["value"])

    for namespace in ("one", "other"):
        assert priority("-n", namespace) == (f"placement-{NAME}-{namespace}-local-data", 100_000)
    assert priority("--set=localDataPriority=null") == priority()
    assert priority("--set=localDataPriority.enabled=false") is None
    (values := tmp_path / "values.yaml").write_text("localDataPriority: {name: db, value: 2000000}")
    assert priority("-f", values) == ("db", 2_000_000)


def test_the_size_of_the_sample_is_a_value():
    found = rendered("--set=scheduler.percentageOfNodesToScore=0")
    assert file_in(found, "scheduler-config.yaml")["percentageOfNodesToScore"] == 0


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
        ("settings.holdTimeout=30", "holdTimeout"),
        ("scheduler.extraArgs={--leader-elect=false}", "which the chart decides"),
        ("scheduler.extraArgs={--config,other.yaml}", "which the chart decides"),
        ("affinity.nodeAfinity.x=y", "nodeAfinity"),
        ("schedulerNames={default-scheduler}", "use routing.enabled"),
        ("lease.name=kube-scheduler", "would stop the cluster's own scheduler"),
        ("routing.enabled=true", "keep HwameiStor's webhook"),
    ],
)
def test_a_wrong_value_is_refused(value, words):
    flags = ["--kube-version=1.33.1", f"--set={value}"]
    assert words in helm("template", "placement", CHART, *flags, fails=True)


# For each setting: values as people write them, and slips.
SETTINGS = {
    "headroom": (["10%", "2.5 %", "20Gi", "20 GiB", 0, 2**30], ["lots", "100%", "10gb", 10, 0.1]),
    "holdTimeout": (["90s", "1m30s", "1.5h", "2 m", None], [30, "30", "2min", "-1s", 0]),
    "startupQuiet": ([0, "0", "500ms"], [5, "soon"]),
    "logLevel": (["debug", "INFO"], ["warn", 4]),
    "maxBodySize": (["1Gi", "200 MiB", 1000], ["big", 0]),
    "wakeRate": ([0.5, 50, "50"], [0, "fast", True]),
    "wakeBurst": ([1, "100"], [0, 1.5, 10**7, "many"]),
    "retryOnNoOffers": ([True, "false", "yes"], ["ture", 2]),
    "failOpenRules": (["*", "a, b", ["a", "b"], []], [[1], {"a": "b"}]),
    "underlay": (["host.ns:9999", "[::1]:80"], ["host", ":80", "http://host:80"]),
    "providers": (
        [{"latency": "a:1"}, "a=b:1, c = [::1]:2,", ["a=b:1"], {}, ""],
        [{"latency": "a"}, "a:1", ["a=b"]],
    ),
    "sharedPools": (["a+b, c + d", ["a+b"], [["a", "b"]], ""], ["a,b", ["a", "b"], [["a"]]]),
    "clusterDomain": (["corp.example"], ["a b"]),
}


def extender_takes(name, value):
    try:
        sources.load(Settings, {}, {}, ("settings", orjson.dumps({name: value})))
    except CommandError:
        return False
    return True


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
@pytest.mark.parametrize("right", [True, False])
def test_helm_and_the_extender_agree_on_each_setting_s_value(tmp_path, package, right):
    cases = {name: values[not right] for name, values in SETTINGS.items()}
    for turn in range(max(map(len, cases.values()))):
        settings = {name: values[turn] for name, values in cases.items() if turn < len(values)}
        assert {n for n, value in settings.items() if extender_takes(n, value) != right} == set()
        file = tmp_path / "values.json"
        file.write_bytes(orjson.dumps({"settings": settings}))
        words = ("template", CHART, "--kube-version=1.34.3", "-f", file)
        output = helm(*words, package=package, fails=not right)
        if not right:
            assert set(re.findall(r"settings[./](\w+)", output)) == settings.keys(), output


POD_VALUES = {
    "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    "podLabels": {"team": "storage", "tier": 1, "app.kubernetes.io/name": "theirs"},
    "podAnnotations": {"prometheus.io/scrape": True, "note": "a: {{ b }}\n# c", "id": 12345678},
    "podSecurityContext": {"fsGroup": 2000, "runAsUser": None, "runAsGroup": 0},
    "scheduler": {"extraArgs": ["--v=4", "--feature-gates=A=true,B=false"]},
}


def parent_chart(folder, **dependency):
    shutil.copytree(CHART, folder / "charts" / NAME)
    dependencies = [{"name": NAME, "version": __version__, **dependency}]
    chart = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": dependencies}
    (folder / "Chart.yaml").write_bytes(orjson.dumps(chart))
    return folder


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
@pytest.mark.parametrize("subchart", [False, True])
def test_the_usual_values_reach_the_pod(tmp_path, package, subchart):
    chart = parent_chart(tmp_path / "parent") if subchart else CHART
    file = tmp_path / "values.json"
    file.write_bytes(orjson.dumps({NAME: POD_VALUES} if subchart else POD_VALUES))
    deployment = rendered("-f", file, chart=chart, package=package)["Deployment"]["spec"]
    metadata, pod = deployment["template"]["metadata"], deployment["template"]["spec"]
    ours = deployment["selector"]["matchLabels"]
    assert metadata["labels"] == {"team": "storage", "tier": "1", **ours}
    annotations = {"prometheus.io/scrape": "true", "note": "a: {{ b }}\n# c", "id": "12345678"}
    assert annotations.items() < metadata["annotations"].items()
    assert pod["affinity"] == POD_VALUES["affinity"]
    assert pod["securityContext"] == {
        "fsGroup": 2000,
        "runAsGroup": 0,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert pod["containers"][1]["args"] == POD_VALUES["scheduler"]["extraArgs"]


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
@pytest.mark.parametrize("condition", [{"condition": "podPlacer.enabled"}, {}])
def test_a_parent_chart_switches_it_on_and_off(tmp_path, package, condition):
    parent = parent_chart(tmp_path, alias="podPlacer", **condition)

    def with_enabled(value):
        flag = f"--set=podPlacer.enabled={value},global.region=eu"
        everything = (each.replace("--set=", "--set=podPlacer.") for each in EVERYTHING)
        return rendered(flag, *everything, version="1.36.0", chart=parent, package=package)

    assert with_enabled("false") == {}
    found = with_enabled("true")
    assert found.keys() == rendered(*EVERYTHING, version="1.36.0").keys()
    assert found["Deployment"]["metadata"]["name"] == "placement-podplacer"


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
