import pytest

from extender.advice.doctor.wiring import backoff_advice, differences
from extender.kube.fields import Fields
from extender.sandbox.control_plane import shipped_scheduler_config

OURS = frozenset(["hwameistor-scheduler"])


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
        (profile(percentageOfNodesToScore=10), "scheduler].percentageOfNodesToScore"),
        (profile(pluginConfig=[]), "minCandidateNodesPercentage"),
        (
            profile(plugins={"multiPoint": {"disabled": [{"name": "VolumeBinding"}]}}),
            "VolumeBinding",
        ),
        (entry(preemptVerb=None), "preemptVerb"),
        (entry(weight=10), "weight"),
        (entry(nodeCacheCapable=None), "nodeCacheCapable"),
        (entry(managedResources=[{"name": "gpu"}]), "managedResources"),
        (entry(httpTimeout=None), "httpTimeout"),
    ],
)
def test_each_departure_from_the_shipped_configuration_is_found(spoil, setting):
    config = shipped_scheduler_config()
    spoil(config)
    ((found, _, _),) = differences(Fields(config), OURS)
    assert setting in found


@pytest.mark.parametrize(
    ("version", "given", "advised"),
    [
        ((1, 32), 1, None),
        ((1, 32), None, 1),
        ((1, 33), None, None),
        ((1, 34), 10, None),
        ((1, 33), 1, "left out"),
    ],
)
def test_the_right_backoff_depends_on_the_scheduler_s_version(version, given, advised):
    advice = backoff_advice(Fields({"podMaxBackoffSeconds": given}), version)
    assert (advice and advice[1]) == advised


def test_another_extender_beside_ours_is_no_departure():
    config = shipped_scheduler_config()
    config["extenders"].insert(
        0, {"urlPrefix": "http://gpu", "filterVerb": "filter", "ignorable": True}
    )
    assert list(differences(Fields(config), OURS)) == []
