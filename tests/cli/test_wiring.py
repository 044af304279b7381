import pytest

from extender.cli.doctor.wiring import differences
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
        (lambda c: c.pop("podMaxBackoffSeconds"), "podMaxBackoffSeconds"),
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


def test_another_extender_beside_ours_is_no_departure():
    config = shipped_scheduler_config()
    config["extenders"].insert(
        0, {"urlPrefix": "http://gpu", "filterVerb": "filter", "ignorable": True}
    )
    assert list(differences(Fields(config), OURS)) == []
