"""The running extender keeps the room of a move that a command has recorded."""

import msgspec
import pytest

from extender.pods.cluster.assumed import Basis
from extender.pods.volumes.move_records import MOVES, Step, StepVolume
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support.moves import Site


@pytest.fixture
def site():
    site = Site()
    for name in "abc":
        site.add_node(name)
    site.volume("data", ["a"], 60)
    site.claim("new", 50)
    return site


def record(site, action="migrate", started=False):
    pool = "LocalStorage_PoolHDD/bytes"
    volume = StepVolume("pv-data", "default/data", "uid-data", "lv-data", 60 * GIB, pool)
    step = Step("drain", action, "a", "b", (), (volume,), {"cpu": 3000}, started)
    annotate(site, msgspec.json.encode([step]).decode())


def annotate(site, text):
    site.patch("PersistentVolume", "pv-data", metadata={"annotations": {MOVES: text}})


@pytest.mark.parametrize("ending", [None, "not JSON", '[{"action": 1}]'])
def test_neither_time_nor_a_restart_frees_the_target(site, ending):
    record(site)
    site.advance(86400)
    site.restart()
    assert site.passing("new") == ["c"]
    annotate(site, ending)
    assert site.passing("new") == ["b", "c"]


def test_a_volume_that_has_reached_its_target_counts_once(site):
    record(site)
    site.patch("LocalVolume", "lv-data", **objects.migration_target_added("lv-data", GIB, "a", "b"))
    site.claim("rest", 40)
    assert (site.passing("new"), site.passing("rest")) == (["c"], ["a", "b", "c"])


def test_the_target_s_cpu_is_kept_until_the_pod_is_there(site):
    record(site)
    assert (site.passing(cpu="2"), site.passing(cpu="1")) == (["a", "c"], ["a", "b", "c"])
    site.volume("data", ["b"], 60)
    assert site.passing("data", cpu="3") == ["b"]
    site.run("db-0", "b", "data", cpu="1")
    assert site.passing(cpu="2") == ["a", "b", "c"]


def test_pods_that_are_not_bound_yet_count_against_the_target_too(site):
    record(site)
    first = site.pod("first", cpu="1")
    site.context.assumed.assume(first, Basis.PASSED, site.context.index.only("abc"))
    assert site.passing(cpu="1") == ["a", "c"]
    assert "cannot take the pod yet: " in site.judge(cpu="1", nodes=["b"]).parked


def test_a_rebuilt_member_s_new_claim_takes_over_the_room(site):
    record(site, "rebuild", started=True)
    site.delete("PersistentVolumeClaim", "data")
    site.add(objects.merged(objects.claim("data", 60 * GIB), {"metadata": {"uid": "second"}}))
    assert (site.passing("data"), site.passing("new")) == ([], ["c"])
    site.select("data", "b")
    assert (site.passing("data"), site.passing("new")) == (["b"], ["c"])
