from extender.sandbox.objects import GIB
from tests.support.advice import ask


async def test_it_names_each_node_whose_loss_leaves_something_without_a_place(site):
    assert (await site.plan("capacity", "--survive", "1"))["unabsorbed"] == []
    site.volume("large", ["a"], 80)
    site.volume("medium", ["b"], 30)
    site.volume("small", ["c"], 25)
    site.run("db-0", "a", "large")
    site.run("web-0", "b", cpu="3")
    site.run("web-1", "c", cpu="2")
    site.run("web-2", "a", cpu="1500m")
    plan = await site.plan("capacity", "--survive", "1")
    assert [
        (e["node"], e["pods"], e["missingBytes"], e["missingCpuMillis"]) for e in plan["unabsorbed"]
    ] == [
        ("a", ["default/db-0"], {"HDD": 80 * GIB}, 0),
        ("b", ["default/web-0"], {}, 3000),
    ]
    assert plan["status"] == 1
    assert "80Gi of HDD" in (await ask(site, "capacity", "--survive", "1")).text
