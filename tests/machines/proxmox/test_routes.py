import asyncio

import pytest
from aiohttp import web

from extender.machines.proxmox import service
from tests.support.proxmox import TOKEN, StandInProxmox


@pytest.fixture(autouse=True)
def one_node(pve):
    pve.node("a", 4097)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("name", "", "required"),
        ("name", "a\nb", "printable"),
        ("name", "..", "dots"),
        ("name", 7, "string"),
        ("cores", None, "required"),
        ("cores", 0, "greater than"),
        ("cores", True, "whole number"),
        ("cores", 1.5, "integer"),
        ("memoryMiB", "4Gi", "integer"),
        ("memoryMiB", 2**33, "less than"),
        ("memoryMB", 1, "did you mean memoryMiB?"),
        ("sockets", -1, "greater than"),
        ("diskGiB", [], "integer"),
        ("allowedNodes", ["a", 1], "string"),
        ("nodeRegex", "[", "unclosed character class"),
        ("vmid", 99, "greater than"),
        ("vmid", 10**9, "less than"),
        *[("vmidRange", text, "FIRST-LAST") for text in ("10-20", "a-110", "110-b", "300-200")],
        ("template", 99, "greater than"),
        ("apart", [7], "string"),
        ("together", ["g"] * 33, "at most 32"),
        ("haRules", [7], "string"),
        ("haRules", ["r"] * 33, "at most 32"),
        ("strategy", "random", "least-loaded"),
        ("cluster", "other", "one of default"),
    ],
)
async def test_a_bad_field_is_named(placer, field, value, cause):
    body = {"name": "web", "cores": 1, "memoryMiB": 1} | {field: value}
    response = await placer.client.post("/placements", json=body)
    reply = await response.json()
    assert (response.status, reply["field"]) == (400, field)
    assert reply["error"].startswith(f"{field}: ")
    assert cause in reply["error"]
    assert await placer.states() == {}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("", b"", 400, "not valid JSON"),
        ("", b"\xff", 400, "not valid JSON"),
        ("", b"[" * 5000, 400, "not valid JSON"),
        ("", b"[]", 400, "must be a JSON object"),
        ("", b" " * 70_000, 413, "over 65536 bytes"),
        ("?dryrun=true", b"{}", 400, "dryRun is the only one"),
        ("?dryRun", b"{}", 400, "true or false"),
    ],
    ids=range(7),
)
async def test_a_bad_body_or_query(placer, path, body, status, cause):
    response = await placer.client.post(f"/placements{path}", data=body)
    assert response.status == status
    assert cause in (await response.json())["error"]


async def test_the_list(placer):
    body = b'\xef\xbb\xbf{"name": "web", "cores": 2, "memoryMiB": 512, "group": "g"}\r\n'
    assert (await placer.client.post("/placements", data=body)).status == 200
    (listed,) = (await (await placer.client.get("/placements")).json())["placements"]
    assert listed == {
        **{"name": "web", "cluster": "default", "node": "a", "vmid": 100, "storage": "local-lvm"},
        **{"state": "held", "createdAt": "1970-01-01T00:16:40Z"},
        "heldUntil": "1970-01-01T00:46:40Z",
        "needs": {"cores": 2, "sockets": 1, "memoryMiB": 512, "group": "g", "strategy": "spread"},
    }


@pytest.mark.parametrize("privilege", ["Sys.Audit", "Datastore.Audit", "VM.Audit"])
async def test_a_missing_privilege_is_named(pve, placer, privilege):
    pve.guest(100, "a", 1)
    pve.privileges.remove(privilege)
    assert f"lacks {privilege};" in (await placer.refusal(status=503))["error"]
    ready = await placer.client.get("/readyz")
    assert (ready.status, privilege in await ready.text()) == (503, True)


async def test_a_hidden_guest_s_vmid_is_not_given(pve, placer):
    pve.guest(500, "a", 1)
    pve.privileges.remove("VM.Audit")
    refused = await placer.refusal(vmidRange="500-600", status=503)
    assert "guest 500 exists but is not listed: the API token lacks VM.Audit" in refused["error"]
    assert await placer.states() == {}


async def test_losing_a_privilege_forgets_no_placement(pve, placer):
    await placer.place("web", vmid=500)
    pve.guest(500, "a", 1024)
    assert await placer.states() == {"web": "built"}
    pve.privileges.remove("VM.Audit")
    await placer.refusal(status=503)
    assert await placer.states() == {"web": "built"}


@pytest.mark.parametrize(
    ("call", "reply", "cause"),
    [
        ("resources", {"status": 595, "reason": "No route to host"}, "595 No route to host"),
        ("resources", {"text": "<html>"}, "not with Proxmox's JSON"),
        ("resources", {"text": '{"data": null}'}, "not a list of resources"),
        ("resources", {"text": '{"data": []}'}, "lists no nodes"),
        ("resources", {"text": '{"data": [{"type": "qemu", "node": "a"}]}'}, "vmid of qemu"),
        ("resources", {"status": 302, "headers": {"Location": "/elsewhere"}}, "answered 302"),
        ("nextid", {"text": '{"data": "soon"}'}, "not a vmid"),
        *[("nextid", {"text": f'{{"data": {n}}}'}, "not a vmid from 100") for n in (0, 99, 10**9)],
        ("nextid", {"status": 500}, "answered 500"),
        ("vmid=100", {"status": 500}, "answered 500"),
    ],
)
async def test_a_proxmox_that_cannot_be_read_holds_nothing(pve, placer, call, reply, cause):
    async def replace(request):
        return web.Response(**reply) if request.path_qs.endswith(call) else None

    pve.before_reply = replace
    assert cause in (await placer.refusal(status=503))["error"]
    pve.before_reply = None
    assert await placer.has_room_for_exactly(4096)


@pytest.mark.parametrize("reply", [{"status": 403}, {"text": '{"data": {"console": "vv"}}'}])
async def test_the_datacenter_s_options_are_optional(pve, placer, reply):
    async def replace(request):
        return web.Response(**reply) if request.path.endswith("options") else None

    pve.before_reply, pve.first_id, pve.id_limit = replace, 2_000_000, 3_000_000
    assert [(await placer.place())["vmid"] for _ in range(2)] == [2_000_000, 2_000_001]


async def test_a_wrong_token_is_not_repeated_in_the_message(pve, placer):
    pve.token = "another"
    error = (await placer.refusal(status=503))["error"]
    assert "401 invalid token value!: check the API token" in error
    assert TOKEN not in error


async def test_requests_behind_a_proxmox_that_hangs_end_at_the_time_limit(pve, placer, monkeypatch):
    proceed = asyncio.Event()
    pve.before_reply = lambda _: proceed.wait()
    with monkeypatch.context() as patch:
        patch.setattr(service, "TIME_LIMIT", 0.05)
        replies = await asyncio.gather(*(placer.refusal(status=503) for _ in range(5)))
    assert all("took over" in each["error"] for each in replies)
    proceed.set()
    assert await placer.has_room_for_exactly(4096)


async def test_a_bearer_token_guards_all_but_the_probes(start):
    client = (await start(bearer_token="sesame")).client
    for method, path in [("POST", ""), ("GET", ""), ("DELETE", "/web")]:
        for given in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
            assert (await client.request(method, f"/placements{path}", headers=given)).status == 401
    assert (await client.get("/placements", headers={"Authorization": "bearer sesame"})).ok
    assert [(await client.get(path)).ok for path in ("/healthz", "/readyz", "/metrics")] == [
        True
    ] * 3


async def test_a_web_page_cannot_post_to_loopback(placer):
    assert (await placer.client.post("/placements", headers={"Origin": "null"})).status == 403


async def test_each_cluster_has_its_own_holds_settings_and_health(pve, start, aiohttp_server):
    other = await StandInProxmox().serve(aiohttp_server)
    other.node("a", 4097)
    other.token = "theirs"
    clusters = [
        {"name": "east", "url": pve.url + "/api2/json/"},
        {"name": "west", "url": other.url, "token": "PVEAPIToken=theirs", "memoryOvercommit": 2},
    ]
    placer = await start(url=None, clusters=clusters)
    assert await placer.place("web", 4096, cluster="east") == await placer.place(
        "web", 4096, cluster="west"
    )
    assert [await placer.fits(cluster=name) for name in ("east", "west")] == [False, True]
    assert (await placer.refusal(status=400))["error"] == "cluster: must be one of east, west"

    await placer.refusal(cluster="east")
    await placer.client.delete("/placements/web?cluster=west")
    await other.server.close()
    listed = (await (await placer.client.get("/placements")).json())["placements"]
    assert [each["cluster"] for each in listed] == ["east"]
    assert (await placer.client.get("/readyz")).ok
    metrics = await (await placer.client.get("/metrics")).text()
    for line in [
        'extender_placements_total{cluster="east"} 1.0',
        'extender_refusals_total{cluster="east",rule="held"} 1.0',
        'extender_holds{cluster="east"} 1.0',
        'extender_cluster_readable{cluster="west"} 0.0',
    ]:
        assert line in metrics
