"""A pod that the watch has brought is not read again, unless it is sent in another state."""

from pathlib import Path

import orjson
import pytest

from extender.kube.fields import Fields
from extender.pods import known_pods
from extender.pods.known_pods import KnownPods
from extender.sandbox import objects
from extender.server import wire

RECORDED = (Path(__file__).parents[1] / "data/wire/filter.json").read_bytes()


def as_watched(sent):
    return {"kind": "Pod", "apiVersion": "v1", **sent}


def small_pod(name, **spec):
    return {"metadata": {"name": name, "namespace": "default"}, "spec": spec}


@pytest.mark.parametrize("managed_fields", [True, False])
def test_the_recorded_pod_is_the_watched_one(world, managed_fields):
    watched, call = as_watched(orjson.loads(RECORDED)["Pod"]), orjson.loads(RECORDED)
    world.show(watched)
    assert watched == as_watched(call["Pod"])
    if not managed_fields:
        del call["Pod"]["metadata"]["managedFields"]
    offer = wire.decode_offer(orjson.dumps(call), world.context.known_pods)
    assert offer.pod is world.context.pods.get("default/restore")
    assert offer == wire.decode_offer(RECORDED, KnownPods())


def test_an_edit_under_the_same_version_is_read_afresh(world):
    known, call = world.context.known_pods, orjson.loads(RECORDED)
    world.show(as_watched(call["Pod"]))
    call["Pod"] = objects.merged(call["Pod"], {"spec": {"priority": 7}})
    assert wire.decode_offer(orjson.dumps(call), known).pod.priority == 7


def test_only_the_latest_waiting_pods_are_remembered(monkeypatch):
    monkeypatch.setattr(known_pods, "REMEMBERED", 2)  # Room for four that have one form.
    known = KnownPods()
    waiting = [small_pod(f"p{number}") for number in range(7)]
    pods = [*waiting, small_pod("bound", nodeName="a")]
    read = [known.read(Fields(pod)) for pod in pods]
    found = [known.find(orjson.dumps(pod)) for pod in pods]
    assert found == [None, None, None, *read[3:7], None]


def test_a_pod_too_deep_to_write_is_still_read():
    pod = small_pod("deep", unread=orjson.loads("[" * 300 + "]" * 300))
    assert KnownPods().read(Fields(pod)).key == "default/deep"


def test_nothing_is_kept_of_an_edited_or_deleted_pod(world):
    states = [small_pod("p", priority=priority) for priority in (1, 2)]

    def remembered():
        return [bool(world.context.known_pods.find(orjson.dumps(each))) for each in states]

    for state in states:
        world.context.pods.put(state)
    assert remembered() == [False, True]
    world.context.pods.remove("default/p")
    assert remembered() == [False, False]
