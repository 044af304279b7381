"""What one tenant can store or send, and that everyone else's pods are placed all the same."""

import asyncio
import contextlib
import subprocess
import sys
from functools import partial

import aiohttp
import orjson
import pytest
import yaml

from extender.kube.quantity import parse_quantity
from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.outcomes import decided, outcomes, placed
from tests.bench.helpers import resident_megabytes
from tests.support import crowds
from tests.support.kubectl import MANIFESTS, kubectl
from tests.support.providers import StandInServer, serving
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
BAD_RULES = objects.pod("bad-rules", annotations={"rules": "%YAML 1.3\n---\n[]"})
NEAR_DB = {"rules": "[{name: topology-distance, limit: node}]", "peers": "app=db"}
DEEP = b'{"f:a":' * 1100 + b"{}" + b"}" * 1100
NOT_UTF_8 = b'{"f:\xff":{}}'
POISON = {"deep": DEEP, "not-utf-8": NOT_UTF_8}
# Below the 25 to 30 s that a plain pod waits when each pod of a crowd gets its own wait.
PLAIN_LIMIT = 20


async def create_with_managed_fields(api, raw, fields):
    """The sandbox's client cannot decode the reply, nor list such a pod."""
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    managed = {"managedFields": [{**entry, "fieldsV1": orjson.Fragment(fields)}]}
    with pytest.raises((orjson.JSONDecodeError, UnicodeDecodeError)):
        await api.create(merged(raw, {"metadata": managed}))


@contextlib.asynccontextmanager
async def poisoned_pods(api, scheduler):
    for name, fields in POISON.items():
        await create_with_managed_fields(api, objects.pod(name, schedulerName=scheduler), fields)
    try:
        yield
    finally:
        for name in POISON:
            with contextlib.suppress(orjson.JSONDecodeError, UnicodeDecodeError):
                await api.delete("Pod", name)


def on_node(name, size, node):
    return merged(objects.claim(name, size), {"metadata": {"annotations": {SELECTED_NODE: node}}})


async def doctor_says(cluster):
    command = [
        sys.executable,
        "-m",
        "extender",
        "doctor",
        f"--kubeconfig={cluster.plane.kubeconfig}",
    ]
    done = await asyncio.to_thread(subprocess.run, [*command, "-o", "json"], capture_output=True)
    checks = orjson.loads(done.stdout)["checks"]
    return {check["name"]: [each["message"] for each in check["findings"]] for check in checks}


async def restart(cluster):
    cluster.extender.kill()
    await cluster.extender.launch()


async def test_rules_that_break_the_yaml_library_refuse_only_their_pod(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.start()
    await cluster.api.create(BAD_RULES)
    assert "rules is malformed" in (await decided(cluster.api, ["bad-rules"]))["bad-rules"].refusal
    assert (await cluster.event("Unreadable"))["involvedObject"]["name"] == "bad-rules"
    assert await cluster.metric("extender_object_failures_total") == 1
    assert "The extender cannot read this Pod" in cluster.extender.log.read_text()
    await restart(cluster)
    await cluster.submit([objects.claim("good", "1Gi")])
    assert await placed(cluster.api, "good") == "n0"


@pytest.mark.parametrize("scheduler", ["another", "hwameistor-scheduler"])
async def test_a_pod_that_orjson_cannot_decode_stops_neither_the_watch_nor_the_list(
    cluster, scheduler
):
    await cluster.add_nodes(3, 100)
    await cluster.start()
    async with poisoned_pods(cluster.api, scheduler):
        for name in POISON if scheduler != "another" else ():
            node_of = ("get", "pod", name, "-o", "jsonpath={.spec.nodeName}")
            await eventually(partial(kubectl, cluster.plane, *node_of), f"pod {name} to be bound")
        for number, how in enumerate(["watch", "list"]):
            db = objects.pod(f"db-{how}", nodeName=f"n{number}", labels={how: "db"})
            annotations = {**NEAR_DB, "peers": f"{how}=db"}
            await cluster.api.create(db, objects.pod(how, annotations=annotations))
            assert await placed(cluster.api, how) == f"n{number}"
            await restart(cluster)


async def test_a_pod_whose_watch_line_is_over_4_mib_is_placed(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.start()
    # The API server writes each of these as six bytes.
    containers = [{"name": "main", "image": "pause", "args": ["<" * 1_000_000]}]
    await cluster.api.create(objects.pod("long", containers=containers, labels={"app": "db"}))
    await cluster.api.create(objects.pod("web", annotations=NEAR_DB))
    assert await cluster.bound(2) == {"long": "n0", "web": "n0"}
    assert "not watching" not in cluster.extender.log.read_text()


async def test_a_claim_that_can_never_fit_its_node_closes_nothing(cluster):
    await cluster.add_nodes(1, 1000)
    cluster.storage.ignored.add("huge")
    await cluster.start()
    await cluster.api.create(on_node("huge", "2Ti", "n0"))
    event = await cluster.event("PromiseEnded")
    assert event["message"].endswith("n0 has no pool or disk for 2Ti")
    await cluster.submit([objects.claim("good", "1000Gi")])
    assert await placed(cluster.api, "good") == "n0"
    assert await cluster.metric("extender_stalled_claims") == 1
    assert "claim default/huge is stalled" in (await doctor_says(cluster))["stalled claims"][0]


async def test_a_claim_that_cannot_be_updated_gives_its_room_back(cluster, frozen_claims):
    await cluster.add_nodes(3, 100)
    await cluster.start("--hold-timeout=4s")
    await cluster.submit([objects.claim("frozen", "80Gi")])
    await cluster.metric_reaches("extender_holds", 1)
    await cluster.submit(crowds.claims("rival", 3, "80Gi"))
    assert sorted((await cluster.bound(3)).values()) == ["n0", "n1", "n2"]
    assert (await cluster.event("PromiseEnded"))["involvedObject"]["name"] == "frozen"
    assert "claim default/frozen is stalled" in (await doctor_says(cluster))["stalled claims"][0]

    await frozen_claims()
    await cluster.storage.add_node("new", HDD=100 * GIB)
    assert await placed(cluster.api, "frozen") == "new"
    await cluster.metric_reaches("extender_stalled_claims", 0)
    assert cluster.storage.overfills == []


async def test_preemptors_that_wait_for_room_evict_nobody_and_are_woken(cluster):
    async with crowds.preemptors(cluster):
        await cluster.api.create(objects.pod("plain", cpu="0"))
        await placed(cluster.api, "plain", PLAIN_LIMIT)
        await crowds.all_refused(cluster, 10)
        assert sum(name.startswith("on-") for name in await outcomes(cluster.api)) == 10
        if cluster.plane.version == (1, 32):
            pytest.skip("this version cannot be made to retry a pod that filter never saw")
        # Nothing that kube-scheduler watches changes: the replicas' nodes are named, and no more.
        claim = await cluster.api.get(CLAIM, "pair0")
        nodes = [claim["metadata"]["annotations"][SELECTED_NODE]]
        nodes.append("n1" if nodes == ["n0"] else "n0")
        await cluster.api.create(
            objects.local_volume(f"pvc-{claim['metadata']['uid']}", 60 * GIB, nodes)
        )

        async def evicted():
            left = await outcomes(cluster.api)
            gone = {f"n{n}" for n in range(crowds.NODES) if f"on-n{n}" not in left}
            return gone if len(gone) >= 8 else None

        assert (await eventually(evicted, "eight evictions")).isdisjoint(nodes)


async def test_a_slow_provider_s_pods_let_a_plain_pod_past_and_are_all_placed(cluster):
    async with crowds.provider(cluster):
        await cluster.api.create(objects.pod("plain"))
        await placed(cluster.api, "plain", PLAIN_LIMIT)
        await cluster.bound(102)
        assert await cluster.metric("extender_parkings_total") > 50
        assert await cluster.metric("extender_provider_calls_total") == 100


@pytest.mark.slow
async def test_2000_urgent_pods_that_do_not_fit_starve_nobody(cluster):
    if cluster.plane.version < (1, 33):
        pytest.skip("older versions need the short backoff, with which they do")

    async def backed_off():
        """Until then kube-scheduler starves the rest by itself, whatever the extender does."""
        return await cluster.metric('extender_refusals_total{rule="capacity"}') >= 5 * 2000

    async with crowds.too_large(cluster):
        await eventually(backed_off, "the crowd's backoff to grow", 300)
        await cluster.submit([objects.claim("plain", "1Gi")])
        await placed(cluster.api, "plain", PLAIN_LIMIT)
        cluster.storage.pools["n0"]["HDD"].total += 500 * GIB
        await cluster.storage.report("n0")
        await cluster.bound(3)
        assert cluster.storage.overfills == []


async def send_whole_nodes(cluster):
    """5,000 of 50 KiB, in many small values as a real node is. Returns how many come back."""
    image = {"names": ["registry.example/" + "x" * 60] * 2, "sizeBytes": 1}
    status = orjson.Fragment(orjson.dumps({"images": [image] * 276}))

    async def body():
        yield b'{"Pod":%b,"Nodes":{"items":[' % orjson.dumps(objects.pod("p"))
        for number in range(5000):
            node = orjson.dumps({"metadata": {"name": f"n{number}"}, "status": status})
            assert len(node) > 50 * 1024
            yield b"," * bool(number) + node
        yield b"]}}"

    async with aiohttp.request("POST", f"{cluster.extender.url}/filter", data=body()) as response:
        return (await response.read()).count(b'"metadata"')


async def test_the_largest_calls_fit_the_shipped_memory_limit(cluster):
    deployment = next(yaml.safe_load_all((MANIFESTS / "base/deployment.yaml").read_text()))
    limit = deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
    await cluster.start(scheduler=False)
    assert await asyncio.gather(*(send_whole_nodes(cluster) for _ in range(3))) == [5000] * 3
    # Half of it, since the caches of a large cluster take most of the other half.
    assert resident_megabytes(cluster.extender.pid) * 10**6 < parse_quantity(limit) / 2


@pytest.mark.slow
async def test_the_main_job_runs_with_all_of_them_at_once(cluster, frozen_claims):
    api, storage = cluster.api, cluster.storage
    async with serving(StandInServer()) as server, contextlib.AsyncExitStack() as stack:
        flags = [f"--provider=latency={server.address}", "--hold-timeout=20s"]
        nodes = await crowds.started(cluster, *flags, cpu="2")
        server.costs["latency"], server.delay = dict.fromkeys(nodes, 0), 0.2
        await cluster.create_all(objects.pod(f"on-{n}", cpu="1500m", nodeName=n) for n in nodes)
        await cluster.submit(crowds.claims("large", 2000, "500Gi"), **crowds.URGENT)
        await crowds.all_refused(cluster, 2000)
        await stack.enter_async_context(crowds.churn(cluster))
        await stack.enter_async_context(poisoned_pods(api, "another"))
        storage.ignored.add("huge")
        await api.create(BAD_RULES, on_node("huge", "2Ti", "n0"))
        await cluster.submit([objects.claim("frozen", "80Gi")], cpu="0")
        await cluster.submit(crowds.claims("evicts", 10, "60Gi"), cpu="1", **crowds.URGENT)
        await cluster.create_all(
            objects.pod(f"s{n}", annotations=crowds.PRICED) for n in range(100)
        )

        for name in ("before", "after"):
            await api.create(objects.claim(name, "5Gi"), objects.claim(f"near-{name}", "5Gi"))
            await api.create(objects.pod(name, name, labels={name: "db"}, cpu="0"))
            node = await placed(api, name, 240)
            annotations = {**NEAR_DB, "peers": f"{name}=db"}
            await api.create(
                objects.pod(f"near-{name}", f"near-{name}", annotations=annotations, cpu="0")
            )
            assert await placed(api, f"near-{name}", 240) == node
            if name == "before":
                assert await send_whole_nodes(cluster) == 5000
                await restart(cluster)
        assert storage.overfills == []
