"""filter and prioritize, with long lists of names and in both forms of the scores."""

import json
from random import Random
from statistics import multimode

import orjson
import pytest

from extender.cli.settings import Settings
from extender.sandbox import objects
from extender.server import wire
from extender.server.app import make_app

NAMES = [f"node-{number}" for number in range(2000)]
ENCODINGS = {
    "as kube-scheduler writes it": orjson.dumps,
    "with blanks": lambda body: json.dumps(body).encode(),
    "with the names first": lambda body: orjson.dumps(dict(reversed(body.items()))),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize(("count", "gib"), [(2000, 1), (2000, 5), (2000, 8), (2000, 10), (420, 1)])
async def test_the_verbs_answer_as_a_plain_loop_does(world, aiohttp_client, encode, count, gib):
    random = Random(gib)
    sizes = {name: random.randint(1, 10) for name in NAMES}
    for name, size in sizes.items():
        world.node(name, size)
    world.claim("data", gib)
    client = await aiohttp_client(make_app(world.service, Settings().max_body_size))

    async def post(verb, names):
        body = encode({"Pod": objects.pod("p", "data"), "Nodes": None, "NodeNames": names})
        return await (await client.post(f"/{verb}", data=body)).json()

    for _ in range(2):
        offered = random.sample(NAMES, count)
        passing = [name for name in offered if sizes[name] >= gib]
        filtered = await post("filter", offered)
        assert filtered["NodeNames"] == passing
        assert filtered["FailedAndUnresolvableNodes"].keys() == {*offered} - {*passing}

        left = {name: sizes[name] - gib for name in passing}
        scores = {name: left[name] * 10 // max(*left.values(), 1) for name in passing}
        expected = [{"Host": n, "Score": s} for n, s in scores.items() if s or len(passing) < 300]
        # The first comes from filter's decision, and the second from a new one.
        assert await post("prioritize", passing) == await post("prioritize", passing) == expected

        usual = min(multimode(scores.values()))
        expected = [{"Host": n, "Score": s - usual} for n, s in scores.items() if s != usual]
        await post("filter", offered)
        assert await post("prioritize/relative", passing) == expected


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, {}),
        ({"a": 11}, {}),
        ({"a": 11, "b": 11}, {}),
        ({"a": 11, "b": 11, "c": 1}, {"c": -10}),
        ({"a": 11, "b": 1, "c": 1}, {"a": 10}),
        ({"a": 10, "b": 6, "c": 6, "d": 3}, {"a": 5, "d": -3}),
    ],
)
async def test_relative_scores_leave_out_the_commonest(world, aiohttp_client, sizes, expected):
    for name, size in sizes.items():
        world.node(name, size)
    world.claim("data", 1)
    client = await aiohttp_client(make_app(world.service, Settings().max_body_size))
    body = {"Pod": objects.pod("p", "data"), "NodeNames": list(sizes)}
    reply = await client.post("/prioritize/relative", json=body)
    assert {each["Host"]: each["Score"] for each in await reply.json()} == expected


@pytest.mark.parametrize(
    ("pod", "seconds", "expected"), [("p", 0, [4, 10]), ("p", 1, [10, 6]), ("other", 0, [10, 6])]
)
async def test_filter_s_decision_gives_the_scores_only_of_its_own_cycle(
    world, aiohttp_client, pod, seconds, expected
):
    world.node("a", 10)
    world.node("b", 20)
    world.claim("data", 1)
    client = await aiohttp_client(make_app(world.service, Settings().max_body_size))
    await client.post("/filter", json={"Pod": objects.pod("p", "data"), "NodeNames": ["a", "b"]})
    world.node("a", 30)
    world.advance(seconds)
    body = {"Pod": objects.pod(pod, "data"), "NodeNames": ["a", "b"]}
    reply = await client.post("/prioritize", json=body)
    assert [each["Score"] for each in await reply.json()] == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"Pod":%(pod)b,"NodeNames":[%(names)b,7]}', "NodeNames.2000: Input should be a valid s"),
        (b'{"Pod":%(pod)b,"Nodes":null,"NodeNames":["a",7]}', "NodeNames.1: Input should be"),
        (b'{"Pod":{"a":1,"Nodes":null,"NodeNames":[%(names)b]}', "not valid JSON"),
        (b'{"Pod":7,"Nodes":null,"NodeNames":[%(names)b]}', "Pod must be an object"),
        (b'{"Pod":%(pod)b,,"NodeNames":[%(names)b]}', "not valid JSON"),
        (b'{"Pod":{"a":1,"NodeNames":[%(names)b]}', "not valid JSON"),
        (b'{"Pod":%(pod)b,"x":{"a":1,"NodeNames":[%(names)b]}}', "NodeNames or Nodes is required"),
    ],
)
def test_a_bad_body_with_many_names_is_still_refused(body, cause):
    parts = {b"pod": orjson.dumps(objects.pod("p")), b"names": orjson.dumps(NAMES)[1:-1]}
    with pytest.raises(wire.BadRequest, match=cause):
        wire.decode_offer(body % parts)
