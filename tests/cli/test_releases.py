import pytest

from extender import __version__
from extender.advice.doctor.releases import VERSION_ANNOTATION, mismatches
from extender.advice.installations import OUR_LABEL, File, Installation
from extender.kube.fields import Fields

NOW = __version__


def findings(manifests, tag, reported=None, labels=(OUR_LABEL,), pod_tag=None):
    deployment = {
        "metadata": {"labels": dict(labels)},
        "spec": {"template": {"metadata": {"annotations": {VERSION_ANNOTATION: manifests}}}},
    }
    image = "registry:5000/extender"
    installation = Installation(Fields(deployment), [], {}, File(), image + tag, "", "", File())
    ended = {"name": "prepare", "state": {"terminated": {"message": reported}}}
    pod = {
        "spec": {"initContainers": [{"name": "prepare", "image": image + (pod_tag or tag)}]},
        "status": {"initContainerStatuses": [ended]},
    }
    return [each.level for each in mismatches(installation, [Fields(pod)])]


@pytest.mark.parametrize(
    ("manifests", "tag", "reported", "levels"),
    [
        (NOW, f":{NOW}", f"{NOW}\n", []),
        (NOW, ":0.1.0", None, ["failure"]),
        (NOW, ":v0.1.0@sha256:00", None, ["failure"]),
        (NOW, ":latest", "0.1.0\n", ["failure"]),
        (NOW, "@sha256:00", "99.0.0\n", ["failure"]),
        (NOW, ":0.1.0", NOW, []),
        (NOW, ":2026.1.5", None, []),
        (NOW, "", "sh: extender: not found", []),
        (None, f":{NOW}", None, ["failure"]),
        (None, ":0.1.0", None, ["warning"]),
        ("99.0.0", ":99.0.0", "99.0.0", ["warning"]),
    ],
)
def test_manifests_image_and_command_are_compared(manifests, tag, reported, levels):
    assert findings(manifests, tag, reported) == levels


def test_a_pod_of_the_previous_image_says_nothing_of_this_one():
    assert findings(NOW, f":{NOW}", "0.1.0", pod_tag=":0.1.0") == []


def test_a_deployment_of_the_user_s_own_has_no_version_to_compare():
    assert findings(None, f":{NOW}", labels=()) == []
