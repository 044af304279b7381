import pytest

from extender.advice.doctor.wiring import misconfigurations
from extender.advice.installations import Serving
from extender.kube.fields import Fields
from extender.sandbox.control_plane import shipped_scheduler_config

OURS = frozenset(["hwameistor-scheduler"])
TOPOLVM = {
    "urlPrefix": "http://127.0.0.1:9251",
    "filterVerb": "predicate",
    "prioritizeVerb": "prioritize",
    "managedResources": [{"name": "topolvm.io/capacity", "ignoredByScheduler": True}],
}
HAMI = {
    "urlPrefix": "https://127.0.0.1:443",
    "filterVerb": "filter",
    "nodeCacheCapable": True,
    "managedResources": [{"name": "nvidia.com/gpu", "ignoredByScheduler": True}],
}


def departures_of(config, version=(1, 34)):
    return list(misconfigurations(Fields(config), version, OURS, Serving()))


def enabling(name):
    return profile(plugins={"filter": {"enabled": [{"name": name}]}})


def profile(**changes):
    return lambda config: config["profiles"][0].update(changes)


def entry(**changes):
    return lambda config: config["extenders"][0].update(changes)


@pytest.mark.parametrize(
    ("spoil", "setting"),
    [
        (lambda c: c.update(apiVersion="kubescheduler.config.k8s.io/v1beta3"), "apiVersion"),
        (lambda c: c["clientConnection"].update(qps=50), "clientConnection.qps"),
        (lambda c: c["clientConnection"].pop("burst"), "clientConnection.burst"),
        (lambda c: c["leaderElection"].pop("resourceName"), "leaderElection.resourceName"),
        (lambda c: c["profiles"].pop(0), "profiles"),
        (lambda c: c.pop("extenders"), "extenders"),
        (profile(pluginConfig=[]), "minCandidateNodesPercentage"),
        (
            profile(plugins={"multiPoint": {"disabled": [{"name": "VolumeBinding"}]}}),
            "VolumeBinding",
        ),
        (enabling("hwameistor-scheduler-plugin"), "hwameistor-scheduler-plugin"),
        (enabling("ConstraintPolicyScheduling"), "ConstraintPolicyScheduling"),
        (enabling("EBSLimits"), "EBSLimits"),
        (lambda c: c["extenders"].append({**HAMI, "bindVerb": "bind"}), "only one"),
        (entry(preemptVerb=None), "preemptVerb"),
        (entry(prioritizeVerb=None), "prioritizeVerb"),
        (entry(prioritizeVerb="prioritize/other"), "prioritizeVerb"),
        (entry(weight=10), "weight"),
        (entry(nodeCacheCapable=None), "nodeCacheCapable"),
        (entry(managedResources=[{"name": "gpu"}]), "managedResources"),
        (entry(httpTimeout=None), "httpTimeout"),
    ],
)
def test_each_departure_from_the_shipped_configuration_is_found(spoil, setting):
    config = shipped_scheduler_config()
    spoil(config)
    (found,) = departures_of(config)
    assert (setting in found.setting, found.level) == (True, "failure")


@pytest.mark.parametrize("verb", ["prioritize", "prioritize/relative"])
@pytest.mark.parametrize("port", [8888, 9000])
def test_either_form_of_scores_will_do(verb, port):
    config = shipped_scheduler_config()
    entry(prioritizeVerb=verb, urlPrefix=f"http://127.0.0.1:{port}", preemptVerb=None)(config)
    assert [found.setting for found in departures_of(config)] == ["the extender's preemptVerb"]


@pytest.mark.parametrize(
    ("version", "given", "advised"),
    [
        ((1, 32), 1, None),
        ((1, 32), None, "be 1"),
        ((1, 33), None, None),
        ((1, 34), 10, None),
        ((1, 33), 1, "be left out"),
    ],
)
def test_the_right_backoff_depends_on_the_scheduler_s_version(version, given, advised):
    found = departures_of({**shipped_scheduler_config(), "podMaxBackoffSeconds": given}, version)
    assert [each.should for each in found] == ([advised] if advised else [])


@pytest.mark.parametrize("other", [TOPOLVM, HAMI])
def test_another_extender_beside_ours_is_no_departure(other):
    config = shipped_scheduler_config()
    config["extenders"].insert(0, other)
    assert departures_of(config) == []


@pytest.mark.parametrize("other", [TOPOLVM, HAMI, {**HAMI, "bindVerb": "bind"}])
def test_another_product_s_extender_is_not_taken_for_ours(other):
    (found,) = departures_of({**shipped_scheduler_config(), "extenders": [other]})
    assert (found.setting, found.should) == ("extenders", "include ours")


def test_the_default_scheduler_may_call_us():
    config = shipped_scheduler_config()
    config["profiles"] = [{**config["profiles"][0], "schedulerName": "default-scheduler"}]
    del config["leaderElection"]
    assert departures_of(config) == []


@pytest.mark.parametrize(("version", "levels"), [((1, 36, 9), []), ((1, 37, 0), ["failure"])])
def test_the_storage_score_must_be_off_where_it_is_on_by_default(version, levels):
    config = shipped_scheduler_config()
    assert departures_of(config, version) == []
    del config["profiles"][1]["plugins"]
    assert [each.level for each in departures_of(config, version)] == levels


def test_a_plugin_that_a_later_kube_scheduler_may_have_is_unchecked():
    config = shipped_scheduler_config()
    enabling("GangScheduling")(config)
    assert [each.level for each in departures_of(config, (1, 36))] == ["unchecked"]
