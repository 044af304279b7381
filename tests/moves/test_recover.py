import pytest

from extender.errors import CommandError
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support.advice import ask
from tests.support.moves import DEAD, outcomes


def database(site, name, **annotations):
    site.write(
        objects.stateful_set(name, 2, [objects.claim("d", 10 * GIB)], annotations=annotations)
    )
    for at, node in enumerate("ab"):
        site.volume(f"d-{name}-{at}", [node], 10)
        site.run(f"{name}-{at}", node, f"d-{name}-{at}", annotations=annotations)


@pytest.mark.parametrize("deleted", [False, True])
async def test_each_pod_fails_over_is_rebuilt_or_waits(site, deleted):
    database(site, "willing", rebuild="true")
    database(site, "silent")
    site.volume("mirror", ["a", "b"], 10, published="a")
    site.run("queue-0", "a", "mirror")
    site.delete("Node", "a") if deleted else site.patch("Node", "a", status=DEAD)
    found = outcomes(await site.plan("recover", "a"))
    assert {name: outcome for name, (outcome, _) in found.items()} == {
        "willing-0": "rebuilds",
        "d-willing-0": "given-up",
        "silent-0": "waits",
        "d-silent-0": "waits",
        "queue-0": "fails-over",
        "mirror": "mirrored",
    }
    named = await site.plan("recover", "a", "--rebuild", "d-silent-0")
    assert outcomes(named)["silent-0"][0] == "rebuilds"
    assert "kubectl patch pv pv-d-willing-0" in (await ask(site, "recover", "a")).text


@pytest.mark.parametrize(("kind", "name"), [("Pod", "db-1"), ("Node", "b")])
async def test_the_last_healthy_member_is_never_given_up(site, kind, name):
    database(site, "db", rebuild="true")
    site.patch("Node", "a", status=DEAD)
    site.patch(kind, name, status=DEAD)
    plan = await site.plan("recover", "a", "--rebuild", "d-db-0")
    assert plan["steps"] == []
    assert "no other member is healthy" in plan["pods"][0]["notes"][0]


async def test_a_drain_gives_up_no_data_that_merely_lacks_room(site):
    database(site, "db", rebuild="true")
    site.volume("d-db-0", ["a"], 95)
    site.volume("filler", ["c"], 10)
    assert outcomes(await site.plan("drain", "a"))["db-0"] == ("nowhere", None)


async def test_a_drain_gives_up_no_volume_that_it_could_migrate_later(site):
    database(site, "db", rebuild="true")
    site.volume("d-db-0", ["a"], 10, migrating=True)
    assert outcomes(await site.plan("drain", "a"))["db-0"] == ("nowhere", None)
    site.volume("d-db-0", ["a"], 10)
    site.patch("LocalVolume", "lv-d-db-0", status={"rawblock": True})
    assert outcomes(await site.plan("drain", "a"))["db-0"][0] == "rebuilds"


@pytest.mark.parametrize(
    ("words", "error"),
    [(["a"], "a is Ready"), (["z"], "no node z"), (["a", "--execute"], "needs --node-is-gone")],
)
async def test_it_refuses(site, words, error):
    with pytest.raises(CommandError, match=error):
        await ask(site, "recover", *words)


def scaled_to(count):
    scaled = {"spec": {"replicas": count}}
    return lambda site: site.write(objects.merged(site.get("StatefulSet", "db"), scaled))


def mounted_by_a_finished_pod(site):
    site.run("backup-0", "a", "d-db-0", kind="Job")
    site.patch("Pod", "backup-0", status={"phase": "Succeeded"})


def other_claim_deleted(site):
    deleting = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    site.patch("PersistentVolumeClaim", "d-db-1", metadata=deleting)


def being_copied_here(site):
    added = objects.migration_target_added("lv-d-db-0", 10 * GIB, "c", "a")
    site.patch("LocalVolume", "lv-d-db-0", **added)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (scaled_to(0), "no longer wants that member"),
        (scaled_to(1), "no other member is healthy"),
        (other_claim_deleted, "no other member is healthy"),
        (mounted_by_a_finished_pod, "finished pod default/backup-0"),
        (being_copied_here, "its data is on c"),
    ],
)
async def test_data_is_not_given_up_in_vain(site, change, words):
    database(site, "db", rebuild="true")
    site.patch("Node", "a", status=DEAD)
    assert outcomes(await site.plan("recover", "a"))["db-0"][0] == "rebuilds"
    change(site)
    plan = await site.plan("recover", "a")
    assert plan["steps"] == []
    assert words in plan["pods"][0]["notes"][0]


async def test_an_ordered_stateful_set_comes_back_in_its_order_or_waits(site):
    claims = [objects.claim("d", GIB)]
    ordered = {"spec": {"podManagementPolicy": "OrderedReady"}}
    site.write(objects.merged(objects.stateful_set("db", 11, claims), ordered))
    for at in range(11):
        site.volume(f"d-db-{at}", [node := "a" if at in (2, 10) else "b"], 1)
        site.run(f"db-{at}", node, f"d-db-{at}")
    site.patch("Node", "a", status=DEAD)
    plan = await site.plan("recover", "a", "--rebuild=d-db-10")
    assert plan["steps"] == []
    assert "no new pod until default/db-2 is Ready" in plan["pods"][0]["notes"][0]
    plan = await site.plan("recover", "a", "--rebuild=d-db-10", "--rebuild=d-db-2")
    assert [step["pods"] for step in plan["steps"]] == [["default/db-2"], ["default/db-10"]]


async def test_a_pod_with_one_volume_that_cannot_move_keeps_all_unless_each_is_named(site):
    site.write(objects.stateful_set("db", 2, [objects.claim(name, GIB) for name in "dw"]))
    for at, node in enumerate("ab"):
        for name in "dw":
            site.volume(f"{name}-db-{at}", [node], 1)
        site.run(f"db-{at}", node, f"d-db-{at}", f"w-db-{at}")
    site.patch("LocalVolume", "lv-w-db-0", status={"rawblock": True})
    for named in ([], ["--rebuild=w-db-0"]):
        plan = await site.plan("drain", "a", *named)
        assert (plan["status"], plan["steps"]) == (1, [])
    plan = await site.plan("drain", "a", "--rebuild=w-db-0", "--rebuild=d-db-0")
    assert [(step["action"], len(step["claims"])) for step in plan["steps"]] == [("rebuild", 2)]


async def test_each_volume_that_waits_says_what_would_really_end_that(site):
    database(site, "db")
    for claim, nodes in {"idle": "a", "alone": "a", "both-dead": "ac", "mirror": "ab"}.items():
        site.volume(claim, [*nodes], 1)
    site.run("single-0", "a", "alone", "mirror")
    site.add(objects.local_volume("orphan", GIB, ["a"]))
    for node in "ac":
        site.patch("Node", node, status=DEAD)
    plan = await site.plan("recover", "a")
    waiting = [each for each in plan["volumes"] if each["outcome"] == "waits"]
    repair = "its only copy is on a; repair the node"
    assert {each["claim"]: each["notes"][0] for each in waiting} == {
        "default/d-db-0": f"{repair}, or give it up with --rebuild default/d-db-0",
        "default/idle": f"{repair}, or give it up by deleting the claim",
        "default/alone": f"{repair}, or give it up by deleting the claim",
        "default/both-dead": "its only copies are on a, c; repair one of those nodes",
        None: f"{repair} if you need it, though no claim uses it",
    }
    assert "Do not delete Node a" in plan["notes"][-1]
    assert (await ask(site, "recover", "a")).text.count("its only cop") == len(waiting)


async def test_a_partial_copy_is_not_called_the_only_one(site):
    database(site, "db")
    being_copied_here(site)
    site.patch("Node", "a", status=DEAD)
    (volume,) = (await site.plan("recover", "a"))["volumes"]
    assert volume["notes"][0].endswith("left replicas on c, a; run doctor")
