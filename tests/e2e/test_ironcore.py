"""`extender ironcore` on a real API server, under the overlay's account, with stand-in CRDs."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from random import Random

import aiohttp
import orjson
import pytest
import yaml

from extender.sandbox import crds
from extender.sandbox.api import Rejected
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.objects import merged
from extender.sandbox.process import Process, free_port
from tests.support.ironcore import KINDS, StandInAgents, machine, pool, pool_of
from tests.support.kubectl import MANIFESTS, kubectl
from tests.support.relay import Relay
from tests.support.waiting import eventually

NAME = "kube-placement-extender-ironcore"
OVERLAY = MANIFESTS / "overlays/ironcore"
TAINTS = [
    {"key": "key", "value": "value", "effect": "NoSchedule"},
    {"key": "key1", "effect": "NoSchedule"},
]


@pytest.fixture(scope="module")
def plane(programs, tmp_path_factory):
    async def start(plane):
        await plane.start()
        async with plane.api() as api:
            await crds.install(api, kinds=KINDS)

    with ControlPlane(programs, tmp_path_factory.mktemp("ironcore")) as plane:
        asyncio.run(start(plane))
        kubectl(plane, "apply", "-k", OVERLAY)
        plane.account = kubectl(plane, "create", "token", NAME, "-n", NAME).strip()
        yield plane


class Instance(Process):
    def __init__(self, plane, *flags, api_port=None, admin=False, pod=()):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        kubeconfig = plane.kubeconfig
        if not admin:
            kubeconfig = plane.write_kubeconfig(plane.folder / f"{port}", api_port, plane.account)
            config = orjson.loads(kubeconfig.read_bytes())
            config["contexts"][0]["context"]["namespace"] = NAME
            kubeconfig.write_bytes(orjson.dumps(config))
        command = [*pod, sys.executable, "-m", "extender", "ironcore", "serve", *flags]
        command += [f"--listen=127.0.0.1:{port}", *([] if pod else [f"--kubeconfig={kubeconfig}"])]
        super().__init__(f"ironcore-{port}", command, plane.folder)

    async def get(self, path):
        self.check()
        try:
            async with aiohttp.request("GET", self.url + path) as response:
                return await response.text()
        except aiohttp.ClientError:
            return ""

    async def shows(self, path, text):
        async def shown():
            return text in await self.get(path)

        await eventually(shown, f"{path} to show {text}")

    async def leads(self):
        await self.shows("/metrics", "extender_leading 1.0")


class Site:
    def __init__(self, plane, api):
        self.plane, self.api, self.instances = plane, api, []

    async def start(self, *flags, **options):
        self.instances.append(instance := Instance(self.plane, *flags, **options))
        instance.start()
        await instance.shows("/readyz", "ok\n")
        return instance

    async def pools(self):
        return {raw["metadata"]["name"]: pool_of(raw) for raw in await self.api.items("Machine")}

    async def placed(self, name):
        async def its_pool():
            return (await self.pools())[name]

        return await eventually(its_pool, f"{name} to have a pool")

    async def counts(self, total):
        async def enough():
            counts = Counter(filter(None, (await self.pools()).values()))
            return counts if counts.total() >= total else None

        return await eventually(enough, f"{total} machines to have a pool")

    async def waits(self, name, words):
        """Its Event says so, as events.k8s.io shows it, and it has no pool."""

        async def posted():
            events = (await self.api.call("GET", "/apis/events.k8s.io/v1/events"))["items"]
            return [e for e in events if e["regarding"]["name"] == name and words in e["note"]]

        (event, *_) = await eventually(posted, f"an Event that {name} waits: {words}")
        assert (await self.pools())[name] is None
        return event

    async def set_status(self, raw):
        name = raw["metadata"]["name"]
        await self.api.patch("MachinePool", f"{name}/status", {"status": raw["status"]})


@pytest.fixture
async def site(plane):
    async with plane.api() as api:
        yield (site := Site(plane, api))
        for instance in site.instances:
            instance.kill()
        for kind in (*KINDS, "Event"):
            await api.delete(kind)
        await api.delete("Lease", namespace=NAME)
    for instance in site.instances:
        assert '"level": "error"' not in instance.log.read_text()


@pytest.fixture
async def running(site):
    await (await site.start()).leads()
    return site


async def test_a_machine_gets_the_pool_and_nothing_else_changes(running):
    await running.api.create(pool("a", x=10))
    created = await running.api.create(machine("m") | {"status": {"state": "Pending"}})
    assert await running.placed("m") == "a"
    bound = await running.api.get("Machine", "m")
    assert bound["spec"] == created["spec"] | {"machinePoolRef": {"name": "a"}}
    assert bound["status"] == {"state": "Pending"}


async def test_a_machine_waits_for_the_first_pool(running):
    await running.api.create(machine("m"))
    event = await running.waits("m", "there are no machine pools")
    assert (event["reason"], event["type"], event["reportingController"], event["action"]) == (
        *("OutOfCapacity", "Normal", "machine-scheduler", "Scheduling"),
    )
    await running.api.create(pool("a", x=10))
    assert await running.placed("m") == "a"


@pytest.mark.parametrize(
    ("pools", "wanted", "expected"),
    [
        (
            [pool("a", x=10), pool("b", labels={"foo": "bar"}, x=10)],
            machine("m", machinePoolSelector={"foo": "bar"}),
            "b",
        ),
        ([pool("b", x=10), pool("a", x=5, y=100)], machine("m"), "b"),
        ([pool("a", x=5), pool("b", x=5, y=5)], machine("m", "y"), "b"),
    ],
    ids=["selector", "most room in its own class", "the only pool with its class"],
)
async def test_the_choice_of_pool(site, pools, wanted, expected):
    await site.api.create(*pools, wanted)
    await site.start()
    assert await site.placed("m") == expected


async def test_every_taint_must_be_tolerated(running):
    await running.api.create(pool("a", taints=TAINTS, x=10), machine("m"))
    await running.waits("m", "not tolerated: a (key=value:NoSchedule, key1:NoSchedule)")
    tolerations = [{"key": "key", "operator": "Equal", "value": "value", "effect": "NoSchedule"}]
    await running.api.patch("Machine", "m", {"spec": {"tolerations": tolerations}})
    await running.waits("m", "not tolerated: a (key1:NoSchedule)")
    tolerations.append({"key": "key1", "operator": "Exists", "effect": "NoSchedule"})
    await running.api.patch("Machine", "m", {"spec": {"tolerations": tolerations}})
    assert await running.placed("m") == "a"


async def test_equal_pools_share_the_machines(running):
    await running.api.create(pool("a", x=50), pool("b", x=50))
    await asyncio.gather(*(running.api.create(machine(f"m{n}")) for n in range(50)))
    assert await running.counts(50) == {"a": 25, "b": 25}


@pytest.mark.parametrize(
    ("at_first", "reason"),
    [
        (pool("a") | {"status": pool("a")["status"] | {"availableMachineClasses": [{"name": "x"}]}},
         "class x is not offered: a"),
        (pool("a", ready=None, x=10), "not Ready: a"),
        (pool("a", ready="False", x=10), "not Ready: a"),
    ],
    ids=["no allocatable", "no condition", "not Ready"],
)  # fmt: skip
async def test_a_machine_waits_for_the_pool_s_status(running, at_first, reason):
    await running.api.create(at_first, machine("m"))
    await running.waits("m", reason)
    await running.set_status(pool("a", x=10))
    assert await running.placed("m") == "a"


async def test_a_full_pool_takes_the_next_machine_when_one_is_gone(running):
    api = running.api
    await api.create(pool("a", x=2), machine("m1"), machine("m2"), machine("m3"))
    await running.waits("m3", "no room for class x: a (2 of 2 slots taken)")
    assert await running.pools() == {"m1": "a", "m2": "a", "m3": None}

    await api.patch("Machine", "m1", {"metadata": {"finalizers": ["example.com/shutdown"]}})
    await api.delete("Machine", "m1")
    await api.create(machine("m4"))
    await running.waits("m4", "2 of 2 slots taken")
    await api.patch("Machine", "m1", {"metadata": {"finalizers": None}})
    assert await running.placed("m3") == "a"
    assert (await running.pools())["m4"] is None


async def test_a_pool_that_is_being_deleted_takes_nothing_and_a_moved_machine_frees_its_slot(
    running,
):
    api, kept = running.api, {"metadata": {"finalizers": ["example.com/drain"]}}
    await api.create(merged(pool("leaving", x=9), kept), pool("a", x=1), machine("m1", on="a"))
    await api.delete("MachinePool", "leaving")
    await api.create(machine("m2", machinePoolSelector={"not": "yet"}))
    await running.waits("m2", "being deleted: leaving")
    await api.patch("Machine", "m2", {"spec": {"machinePoolSelector": None}})
    await running.waits("m2", "being deleted: leaving; no room for class x: a")
    await api.patch("Machine", "m1", {"spec": {"machinePoolRef": {"name": "elsewhere"}}})
    assert await running.placed("m2") == "a"
    await api.patch("MachinePool", "leaving", {"metadata": {"finalizers": None}})


async def test_room_for_ten_takes_ten_while_the_agent_keeps_up(running):
    async with StandInAgents(running.api, {"a": {"x": 10}}, lag=0.05).running() as agents:
        for number in range(10):
            await running.api.create(machine(f"m{number}"))

            async def published(left=str(9 - number)):
                status = (await running.api.get("MachinePool", "a"))["status"]
                return status["allocatable"].get("class/machine.x") == left

            await eventually(published, "the agent to count the machine")
        await running.api.create(machine("extra"))
        await running.waits("extra", "10 of 10 slots taken")
    assert agents.faults == []


async def test_a_refused_patch_is_reported_and_retried_with_no_other_event(running):
    def set_verbs(*verbs):
        patch = [{"op": "replace", "path": "/rules/0/verbs", "value": verbs}]
        role = "patch", "clusterrole", NAME, "--type=json"
        kubectl(running.plane, *role, "-p", orjson.dumps(patch).decode())

    async def forbidden():
        attributes = {"verb": "patch", "group": "compute.ironcore.dev", "resource": "machines"}
        spec = {"user": f"system:serviceaccount:{NAME}:{NAME}", "resourceAttributes": attributes}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return not (await running.api.call("POST", path, {"spec": spec}))["status"]["allowed"]

    set_verbs("get", "list", "watch")
    try:
        await eventually(forbidden)
        await running.api.create(pool("a", x=1), machine("m"))
        assert (await running.waits("m", "forbidden"))["reason"] == "FailedBinding"
    finally:
        set_verbs("get", "list", "watch", "patch")
    assert await running.placed("m") == "a"


async def test_a_burst_with_a_kill_midway_fills_every_pool_exactly(site):
    capacity = {"a": 100, "b": 60, "c": 40}
    async with (
        StandInAgents(site.api, {n: {"x": c} for n, c in capacity.items()}).running() as agents,
        Relay(site.plane.port) as relay,
    ):
        await asyncio.gather(*(site.api.create(machine(f"m{n}")) for n in range(260)))
        first = Instance(site.plane, "--lease-duration=3s", api_port=relay.port)
        site.instances.append(first)
        first.start()
        async with contextlib.aclosing(site.api.watch("Machine")) as changes:
            async for _, raw in changes:
                if pool_of(raw):
                    break
        relay.replies.clear()  # So it dies with patches that have landed, and that it never saw.
        first.kill()
        assert (await site.counts(1)).total() < 200

        second = await site.start()
        assert await site.counts(200) == capacity
        await second.shows("/metrics", "extender_waiting_machines 60.0")
        await second.shows("/metrics", "extender_holds 0.0")
        assert await site.counts(200) == capacity
    assert agents.faults == []


async def test_one_instance_acts_and_hands_over_when_it_stops(site):
    first = await site.start("--lease-duration=10m")
    await first.leads()
    second = await site.start("--lease-duration=5s")
    await site.api.create(pool("a", x=2), machine("m1"))
    await first.shows("/metrics", "extender_placements_total 1.0")
    metrics = await second.get("/metrics")
    assert "extender_leading 0.0" in metrics
    assert "extender_placements_total 0.0" in metrics

    os.kill(first.pid, signal.SIGTERM)
    await eventually(lambda: first.exit_status() == 0, "a clean exit")
    await site.api.create(machine("m2"), machine("m3"))
    await site.waits("m3", "2 of 2 slots taken")
    assert (await site.api.get("Lease", NAME, NAME))["spec"]["leaseTransitions"] == 1


async def test_with_no_namespace_in_the_context_the_lease_is_in_default(site):
    with pytest.raises(Rejected):
        await site.api.get("Lease", NAME)
    await (await site.start(admin=True)).leads()
    assert (await site.api.get("Lease", NAME))["spec"]["leaseDurationSeconds"] == 15


async def test_in_a_pod_it_uses_the_pod_s_account_and_namespace(site, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    account = tmp_path / "secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    files = {"token": site.plane.account, "ca.crt": site.plane.certificate.read_text()}
    for name, content in (files | {"namespace": NAME}).items():
        (account / name).write_text(content)
    api = "KUBERNETES_SERVICE_HOST=127.0.0.1", f"KUBERNETES_SERVICE_PORT={site.plane.port}"
    mounting = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /var/run && exec "$@"', tmp_path]
    await site.api.create(pool("a", x=1), machine("m"))
    await site.start(pod=[*mounting, "env", "-u", "KUBECONFIG", *api])
    assert await site.placed("m") == "a"
    assert (await site.api.get("Lease", NAME, NAME))["spec"]["holderIdentity"]


async def test_a_lease_that_is_forbidden_fails_readiness(site):
    site.instances.append(instance := Instance(site.plane, "--lease=default/other"))
    instance.start()
    await instance.shows("/readyz", "cannot use Lease default/other")


@pytest.mark.parametrize("conditions", [True, False], ids=["v0.5.0", "v0.4.3"])
@pytest.mark.parametrize("order", ["small first", "large first", "mixed"])
async def test_a_mixed_burst_shares_each_host_and_uses_most_of_it(site, order, conditions):
    host = {"small": 16, "medium": 5, "large": 2}
    classes = ["small"] * 8 + ["medium"] * 4 + ["large"] * 6
    if order == "large first":
        classes.reverse()
    elif order == "mixed":
        Random(0).shuffle(classes)
    hosts = dict.fromkeys("abc", host)
    async with StandInAgents(site.api, hosts, conditions=conditions).running() as agents:
        await site.api.create(*(machine(f"m{n:02}", each) for n, each in enumerate(classes)))
        await site.start()

        async def nothing_more_fits():
            pools = list((await site.pools()).values())
            waiting = {each for each, on in zip(classes, pools, strict=True) if not on}
            roomy = {n for n in hosts for each in waiting if agents.used(n) + 1 / host[each] <= 1}
            # One pool may be kept for the oldest machine that waits, which does not fit there yet.
            oldest = next(each for each, on in zip(classes, pools, strict=True) if not on)
            return len(roomy) <= 1 and all(agents.used(n) + 1 / host[oldest] > 1 for n in hosts)

        await eventually(nothing_more_fits, "the pools to fill")
        assert 0.75 * 3 <= sum(map(agents.used, hosts)) <= 3
    assert not agents.faults


async def test_a_pool_without_conditions_goes_by_its_state(running):
    await running.api.create(pool("old", ready=None, state="Pending", x=1), machine("m"))
    await running.waits("m", "not Ready: old")
    await running.set_status(pool("old", ready=None, state="Ready", x=1))
    assert await running.placed("m") == "old"


async def test_a_machine_of_another_class_frees_the_host(running):
    await running.api.create(pool("a", small=4, large=1), machine("small", "small"))
    await running.placed("small")
    await running.api.create(machine("large", "large"))
    await running.waits("large", "a (1 of 1 slots taken, 1 by other classes)")
    await running.api.delete("Machine", "small")
    assert await running.placed("large") == "a"


async def test_a_large_machine_gets_a_pool_though_small_ones_keep_coming(site):
    api, host = site.api, {"small": 2, "large": 1}
    async with StandInAgents(api, {"a": host, "b": host}).running() as agents:
        await api.create(*(machine(f"{on}{n}", "small", on=on) for on in "ab" for n in range(2)))
        await site.start()
        await api.create(machine("large", "large"))
        await site.waits("large", "no room for class large")

        await api.delete("Machine", "a0")
        await api.create(machine("small1", "small"))
        await site.waits("small1", "kept for an older, larger machine: a (for default/large, of")
        await api.delete("Machine", "b0")
        assert await site.placed("small1") == "b"

        await api.create(machine("small2", "small"))
        await site.waits("small2", "kept for an older, larger machine")
        await api.delete("Machine", "a1")
        assert await site.placed("large") == "a"
        assert (await site.pools())["small2"] is None
    assert not agents.faults


async def test_separate_stocks_are_each_filled(site):
    await site.api.create(pool("a", x=2, y=1))
    await site.api.create(*(machine(f"{each}{n}", each) for each in "xy" for n in range(3)))
    await site.start("--separate-stocks")
    await site.waits("x2", "2 of 2 slots taken")
    await site.waits("y1", "1 of 1 slots taken")
    assert await site.counts(3) == {"a": 3}


async def test_explain(site):
    def explain(*arguments):
        command = [sys.executable, "-m", "extender", "ironcore", "explain", *arguments]
        kubeconfig = f"--kubeconfig={site.plane.kubeconfig}"
        return subprocess.run([*command, kubeconfig], capture_output=True, text=True)

    await site.api.create(
        pool("rack-1", capacity={"large": 1}),
        pool("rack-2", ready="False", large=4),
        pool("rack-3", taints=[{"key": "gpu", "effect": "NoSchedule"}], large=4),
        machine("db", "large", on="rack-1"),
        machine("web", "large"),
    )
    shown = [line.rstrip() for line in explain("web").stdout.splitlines()]
    assert "\n".join(shown) in (MANIFESTS.parent / "docs/ironcore.md").read_text()
    assert len(shown) > 5

    bound = orjson.loads(explain("default/db", "-o", "json").stdout)
    assert (bound["pool"], bound["best"], bound["canRun"]) == ("rack-1", "rack-1", True)
    assert [each["rule"] for each in bound["verdicts"]] == ["", "ready", "taint"]
    missing = explain("wev")
    assert missing.returncode == 1
    assert (
        missing.stderr == "extender: there is no machine default/wev; did you mean default/web?\n"
    )


def test_the_overlay_s_pod_is_admitted(plane):
    documents = yaml.safe_load_all(kubectl(plane, "kustomize", OVERLAY))
    (deployment,) = (each for each in documents if each["kind"] == "Deployment")
    spec = deployment["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}
    arguments = "create", "--dry-run=server", "-n", NAME, "-f", "-"
    assert "created" in kubectl(plane, *arguments, stdin=orjson.dumps(pod).decode())
