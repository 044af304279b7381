import io
from pathlib import Path

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extender.cli.settings import Settings
from extender.sandbox import objects
from extender.server import wire
from extender.server.app import make_app
from tests.support.world import NODES, World

RECORDED = Path(__file__).parents[1] / "data" / "wire"
POD = objects.pod("p", "restore")
NOT_THERE = "node(s) refused claim restore: its snapshot default/nightly is not there"


def recorded(verb):
    return (RECORDED / f"{verb}.json").read_bytes()


@pytest.fixture
def serve(aiohttp_client):
    async def serve(world, limit=None):
        client = await aiohttp_client(make_app(world.service, limit or Settings().max_body_size))

        async def post(verb, body):
            data = io.BytesIO(body if isinstance(body, bytes) else orjson.dumps(body))
            response = await client.post(f"/{verb}", data=data)
            return response.status, orjson.loads(await response.read())

        post.client = client
        return post

    return serve


@pytest.fixture
async def post(world, serve):
    for name, size in zip(NODES, (10, 20, 100), strict=True):
        world.node(name, size)
    world.bound("origin", ["a"])
    world.snapshot("nightly", "origin", ["a"])
    world.claim("restore", 1, dataSource=objects.snapshot_source("nightly"))
    return await serve(world)


async def test_the_recorded_filter(post):
    assert await post("filter", recorded("filter")) == (
        200,
        {
            "Nodes": None,
            "NodeNames": ["a"],
            "FailedNodes": {},
            "FailedAndUnresolvableNodes": {"b": NOT_THERE, "c": NOT_THERE},
            "Error": "",
        },
    )


async def test_the_recorded_prioritize(post):
    # 19Gi would stay free on b, 8Gi on a and 99Gi on c.
    scores = [{"Host": "b", "Score": 1}, {"Host": "a", "Score": 0}, {"Host": "c", "Score": 10}]
    assert await post("prioritize", recorded("prioritize")) == (200, scores)


async def test_the_recorded_preempt(post):
    request = orjson.loads(recorded("preempt"))
    victims = request["NodeNameToMetaVictims"]
    assert await post("preempt", request) == (200, {"NodeNameToMetaVictims": victims})
    pinned = {**request, "Pod": POD}
    assert await post("preempt", pinned) == (200, {"NodeNameToMetaVictims": {"a": victims["a"]}})


async def test_the_recorded_bind(world, post):
    uid = orjson.loads(recorded("bind"))["PodUID"]
    world.add(objects.merged(objects.pod("p0"), {"metadata": {"uid": uid}}))
    assert await post("bind", recorded("bind")) == (200, {"Error": ""})
    ((path, binding),) = world.client.created
    assert path == "/api/v1/namespaces/default/pods/p0/binding"
    assert (binding["metadata"]["uid"], binding["target"]["name"]) == (uid, "n153")


async def test_whole_victims_and_empty_lists_come_back_as_meta_victims(post):
    victims = {
        "a": {"pods": [{"metadata": {"name": "v", "uid": "1"}}], "numPDBViolations": 2},
        "b": {"Pods": None},
    }
    _, reply = await post("preempt", {"pod": objects.pod("p"), "nodeNameToVictims": victims})
    assert reply["NodeNameToMetaVictims"] == {
        "a": {"Pods": [{"UID": "1"}], "NumPDBViolations": 2},
        "b": {"Pods": [], "NumPDBViolations": 0},
    }


@pytest.mark.parametrize("case", [str.lower, str.upper, str.title])
async def test_keys_match_in_any_case_and_nodes_come_back_in_the_form_received(post, case):
    _, reply = await post("filter", {case("Pod"): POD, case("NodeNames"): NODES})
    assert (reply["NodeNames"], reply["Nodes"]) == (["a"], None)

    nodes = [objects.node(name) for name in NODES]
    request = {case("Pod"): POD, case("Nodes"): {case("items"): nodes}, case("NodeNames"): None}
    _, reply = await post("filter", request)
    assert (reply["NodeNames"], reply["Nodes"]) == (None, {"items": nodes[:1]})
    _, scores = await post("prioritize", request)
    assert [each["Host"] for each in scores] == NODES


async def test_an_empty_offer_gets_an_empty_answer(post):
    request = {"Pod": POD, "NodeNames": []}
    _, reply = await post("filter", request)
    assert (reply["NodeNames"], reply["Error"]) == ([], "")
    assert await post("prioritize", request) == (200, [])


async def test_nothing_is_guessed_before_the_caches_are_filled(serve):
    world = World(started=False)
    post = await serve(world)
    for verb, expected in [("filter", 200), ("bind", 200), ("prioritize", 503), ("preempt", 503)]:
        status, reply = await post(verb, recorded(verb))
        assert (status, list(reply)) == (expected, ["Error"])
        assert "not ready: still listing Pod" in reply["Error"]
    assert (await post.client.get("/healthz")).status == 200
    assert (await post.client.get("/readyz")).status == 503
    world.service.start()
    assert (await post.client.get("/readyz")).status == 200
    assert "extender_holds 0.0" in await (await post.client.get("/metrics")).text()


def with_pod(**changes):
    return {"Pod": objects.merged(POD, changes), "NodeNames": NODES}


BAD_BODIES = {
    "empty": (b"", "empty"),
    "truncated": (b'{"Pod": {', "not valid JSON"),
    "not UTF-8": (b'{"Pod": "\xff"}', "not valid JSON"),
    "deeply nested": (b"[" * 100_000 + b"]" * 100_000, "the body: must be an object"),
    "deep where it is read": (
        b'{"Pod": {"metadata": {"name": "p"}, "spec": {"volumes": [{"ephemeral": %b}]}}}'
        % (b"[" * 2000 + b"]" * 2000),
        "Pod.spec.volumes[0].ephemeral is not valid JSON, or is nested too deeply",
    ),
    "a list": ([], "the body: must be an object"),
    "null": (None, "the body: must be an object"),
    "no pod": ({"NodeNames": NODES}, "Pod: Field required"),
    "null pod": ({"Pod": None, "NodeNames": NODES}, "Pod: Field required"),
    "pod as text": ({"Pod": "p", "NodeNames": NODES}, "Pod must be an object, not a string"),
    "nameless pod": ({"Pod": {}, "NodeNames": NODES}, "Pod.metadata.name is missing"),
    "no nodes": ({"Pod": POD, "Nodes": None}, "NodeNames or Nodes is required"),
    "names as text": ({"Pod": POD, "NodeNames": "a"}, "NodeNames: Input should be a valid list"),
    "numeric name": (
        {"Pod": POD, "NodeNames": ["a", 1]},
        "NodeNames.1: Input should be a valid str",
    ),
    "nodes as a list": ({"Pod": POD, "Nodes": []}, "Nodes: must be an object"),
    "nameless node": ({"Pod": POD, "Nodes": {"items": [{}]}}, "items[0].metadata.name is missing"),
    "volumes": (with_pod(spec={"volumes": {}}), "Pod.spec.volumes must be a list"),
    "claim name": (
        with_pod(spec={"volumes": [{"persistentVolumeClaim": {"claimName": 7}}]}),
        "Pod.spec.volumes[0].persistentVolumeClaim.claimName must be a string, not an integer",
    ),
    "priority": (with_pod(spec={"priority": True}), "priority must be an integer, not a boolean"),
    "namespace": (with_pod(metadata={"namespace": []}), "namespace must be a string, not a list"),
}


@pytest.mark.parametrize("verb", ["filter", "prioritize"])
@pytest.mark.parametrize(("body", "words"), BAD_BODIES.values(), ids=BAD_BODIES)
async def test_a_bad_body_is_told_why(post, verb, body, words):
    status, reply = await post(verb, body)
    assert status == 400
    assert words in reply["Error"]


@pytest.mark.parametrize(
    ("verb", "body", "words"),
    [
        ("bind", {"PodName": "p", "PodNamespace": "n", "Node": "a"}, "PodUID"),
        ("bind", {"PodName": "p", "PodNamespace": "n", "PodUID": "u", "Node": ""}, "Node"),
        ("preempt", {"Pod": POD}, "NodeNameToMetaVictims or NodeNameToVictims is required"),
        (
            "preempt",
            {"Pod": POD, "NodeNameToMetaVictims": {"a": 1}},
            "Victims.a must be an object",
        ),
        ("preempt", {"Pod": POD, "NodeNameToVictims": {"a": {"Pods": [{}]}}}, "uid is missing"),
    ],
)
async def test_so_is_a_bad_bind_or_preempt(post, verb, body, words):
    status, reply = await post(verb, body)
    assert status == 400
    assert words in reply["Error"]


DEEP = orjson.Fragment(b"[" * 9000 + b"]" * 9000)


@pytest.mark.parametrize("junk", [DEEP, orjson.Fragment(b'[{"f:\xff": {}}]')])
async def test_what_the_api_server_stores_in_managed_fields_is_no_obstacle(post, junk):
    def awkward(raw):
        return objects.merged(raw, {"metadata": {"uid": "1", "managedFields": junk}})

    pod, node = awkward(POD), awkward(objects.node("a"))
    _, reply = await post("filter", {"Pod": pod, "NodeNames": NODES})
    assert reply["NodeNames"] == ["a"]
    _, reply = await post("preempt", {"Pod": pod, "NodeNameToVictims": {"a": {"Pods": [pod]}}})
    assert reply["NodeNameToMetaVictims"]["a"]["Pods"] == [{"UID": "1"}]
    body = orjson.dumps({"Pod": pod, "Nodes": {"items": [node]}})
    response = await post.client.post("/filter", data=body)
    assert b'{"items":[%b]}' % orjson.dumps(node) in await response.read()


async def test_a_pod_that_breaks_its_reader_is_refused(world, post, monkeypatch):
    monkeypatch.setattr(wire, "read_pod", lambda _: 1 / 0)
    status, reply = await post("filter", {"Pod": objects.pod("plain"), "NodeNames": ["a"]})
    assert (status, reply["NodeNames"], reply["Error"]) == (200, [], "")
    assert "cannot be read: ZeroDivisionError" in reply["FailedAndUnresolvableNodes"]["a"]
    assert [(each.key, each.reason) for each in world.notices] == [("default/plain", "Unreadable")]


@pytest.mark.parametrize(
    "bulk",
    [
        pytest.param(b'"Pod": {"x": [%b{}]}' % (b"{}," * 10**6), id="a pod of many objects"),
        pytest.param(b'"NodeNames": [%b"a"]' % (b'"a",' * 3 * 10**6), id="many names"),
        pytest.param(b'"Nodes": {"items": [%b{}]}' % (b"{}," * 200_000), id="many nodes"),
        pytest.param(b'"x": "%b"' % (b"x" * 2**23), id="a long string"),
    ],
)
async def test_a_body_that_would_swell_when_decoded_is_too_large(post, bulk):
    status, reply = await post("filter", b"{%b}" % bulk)
    assert (status, reply["Error"].partition(":")[0]) == (413, "the body is too large")


async def test_an_oversized_body_is_told_the_limit_whether_or_not_it_declares_its_size(
    world, serve
):
    post = await serve(world, limit=1000)

    async def chunks():
        yield b" " * 2000

    for data in (b" " * 2000, chunks()):
        response = await post.client.post("/filter", data=data)
        assert response.status == 413
        assert "the limit is 1000 bytes" in (await response.json())["Error"]


async def test_the_default_limit_admits_5000_large_nodes(post):
    padding = {"metadata": {"annotations": {"padding": "x" * 27_000}}}
    nodes = [objects.merged(objects.node(f"n{number}"), padding) for number in range(5000)]
    body = orjson.dumps({"Pod": POD, "Nodes": {"items": nodes}})
    assert len(body) > 128 * 2**20
    status, reply = await post("filter", body)
    assert (status, len(reply["FailedAndUnresolvableNodes"])) == (200, 5000)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
MODELS = {"filter": wire.NodesRequest, "preempt": wire.PreemptRequest, "bind": wire.BindRequest}


@given(verb=st.sampled_from(list(MODELS)), value=JSON, data=st.data())
def test_any_value_in_any_field_is_a_request_or_a_bad_request(verb, value, data):
    request = parent = orjson.loads(recorded(verb))
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if type(parent) is dict else range(len(parent)))
        )
        if (
            not parent[key]
            or type(parent[key]) not in (dict, list)
            or not data.draw(st.integers(0, 4))
        ):
            break
        parent = parent[key]
    parent[key] = value
    try:
        outcome = wire.decode(orjson.dumps(request), MODELS[verb])
    except wire.BadRequest as error:
        outcome = error
    assert isinstance(outcome, MODELS[verb] | wire.BadRequest)
