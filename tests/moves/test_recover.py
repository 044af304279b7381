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
