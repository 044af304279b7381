"""Against a scripted API server: each request gets the next reply that the test has queued."""

import asyncio

import orjson
import pytest
from aiohttp import web

from extender.kube.client import CALLS_PER_NAMESPACE, CONNECTIONS, CredentialsError, connect
from extender.kube.faults import Faults
from extender.kube.informer import Informer, Pacing
from extender.kube.resources import Resource
from extender.kube.store import Store
from tests.support.waiting import eventually

THINGS = Resource("Thing", "example.com/v1", "things", custom=True)
QUICK = Pacing(silence=60, first_retry=0.01, last_retry=0.01, missing_kind=0.01)


def thing(name, version, colour="red"):
    return {"metadata": {"name": name, "resourceVersion": str(version)}, "colour": colour}


def page(version, *items, more=None):
    return {"metadata": {"resourceVersion": str(version), "continue": more}, "items": items}


def event(change, raw):
    return orjson.dumps({"type": change, "object": raw}) + b"\n"


class Script:
    def __init__(self):
        self.requests = asyncio.Queue()

    async def handle(self, request):
        answer = asyncio.Future()
        self.requests.put_nowait((request, answer))
        return await answer

    async def answer(self, body, status=200):
        """Answers the next request, and returns its query."""
        request, answer = await self.requests.get()
        assert "Authorization" not in request.headers, "the server is plain HTTP"
        data = body if isinstance(body, bytes) else orjson.dumps(body)
        answer.set_result(web.Response(body=data, status=status))
        return dict(request.query)

    async def stream(self):
        """Begins the reply to the next request, and leaves it open."""
        request, answer = await self.requests.get()
        self.cut, response = request.transport.close, web.StreamResponse()
        self.finish = lambda: answer.set_result(response)
        await response.prepare(request)
        return response


@pytest.fixture
async def watching(aiohttp_server, tmp_path):
    script = Script()
    app = web.Application()
    app.router.add_get("/api/v1/namespaces/{name:.*}", script.handle)
    app.router.add_get("/apis/example.com/v1/things{name:.*}", script.handle)
    server = await aiohttp_server(app)
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(
        f"clusters: [{{name: c, cluster: {{server: '{server.make_url('')}'}}}}]\n"
        "users: [{name: u, user: {token: secret}}]\n"
        "contexts: [{name: c, context: {cluster: c, user: u}}]\n"
        "current-context: c\n"
    )
    tasks = []
    async with connect(kubeconfig) as client:

        def start(pacing=QUICK):
            store = Store(THINGS, lambda fields: fields.text("colour"), Faults())
            informer = Informer(client, store, pacing)
            tasks.append(asyncio.create_task(informer.run()))
            return script, store, informer

        start.client, start.script = client, script
        yield start
        for task in tasks:
            assert task.cancel(), task.exception()


async def test_it_lists_in_pages_then_watches_on_from_bookmarks(watching):
    script, store, informer = watching()
    changes = []
    store.subscribe(lambda *change: changes.append(change))
    await script.answer(page(5, thing("a", 1), more="token"))
    await eventually(lambda: store.get("a"))
    assert not informer.synced.is_set()
    assert (await script.answer(page(5, thing("b", 2))))["continue"] == "token"
    events = [
        event("MODIFIED", thing("a", 6)),
        event("MODIFIED", thing("a", 7, "blue")),
        event("DELETED", thing("b", 8)),
        event("BOOKMARK", {"metadata": {"resourceVersion": "99"}}),
    ]
    assert (await script.answer(b"".join(events)))["resourceVersion"] == "5"
    assert (await script.answer(b""))["resourceVersion"] == "99"
    assert informer.synced.is_set()
    assert changes == [
        ("a", None, "red"),
        ("b", None, "red"),
        ("a", "red", "blue"),
        ("b", "red", None),
    ]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(event("ERROR", {"code": 410, "message": "too old"}), 200, id="410 event"),
        pytest.param({"message": "too old"}, 410, id="410 status"),
        pytest.param({"message": "Timeout: Too large resource version: 5"}, 504, id="restored"),
    ],
)
async def test_a_lost_version_is_listed_again_and_what_has_gone_is_dropped(watching, body, status):
    script, store, _ = watching()
    await script.answer(page(5, thing("gone", 1)))
    await script.answer(body, status)
    assert "watch" not in await script.answer(page(9, thing("new", 8, "blue")))
    await eventually(lambda: list(store) == ["blue"])


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        pytest.param(b'{"type": "ADD', 200, id="cut off"),
        pytest.param(event("ERROR", {"code": 500, "message": "etcd"}), 200, id="500 event"),
        pytest.param(b"<html>bad gateway</html>", 502, id="a proxy's error"),
        pytest.param(b"{}", 429, id="throttled"),
    ],
)
async def test_a_broken_watch_resumes_from_the_last_version(watching, rest, status):
    script, store, informer = watching()
    await script.answer(page(5, thing("a", 1)))
    await script.answer(event("ADDED", thing("b", 6)))
    await script.answer(rest, status)
    query = await script.answer(event("DELETED", thing("a", 7)))
    assert (query["watch"], query["resourceVersion"], query["timeoutSeconds"]) == ("true", "6", "1")
    await eventually(lambda: not informer.problem)
    assert [key for key, _ in store.items()] == ["b"]


def awkward(name, version, field, value):
    raw = thing(name, version)
    (raw["metadata"] if field == "managedFields" else raw)[field] = orjson.Fragment(value)
    return raw


AWKWARD = {
    "nested 9,000 deep": b"[" * 9000 + b"]" * 9000,
    "not UTF-8": b'[{"f:\xff": {}}]',
    "half a surrogate pair": b'[{"f:\\ud800": {}}]',
}


@pytest.mark.parametrize("value", AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize("how", ["list", "watch"])
async def test_an_undecodable_field_matters_only_if_it_is_read(watching, how, value):
    script, store, informer = watching()
    items = [
        awkward("unread", 2, "managedFields", value),
        awkward("read", 3, "colour", value),
        {"metadata": orjson.Fragment(b'{"name": "\xff"}')},
        awkward("long", 4, "padding", b'"%b"' % (b"x" * 5 * 2**20)),
        thing("last", 5),
    ]
    await script.answer(page(5, *items) if how == "list" else page(1))
    if how == "watch":
        await script.answer(b"garbage\n" + b"".join(event("ADDED", each) for each in items))
    await eventually(lambda: store.get("last") and informer.synced.is_set())
    assert [key for key, _ in store.items()] == ["unread", "long", "last"]
    assert list(store.unreadable) == ["read"]
    assert store.unreadable["read"].startswith("colour must be a string")
    assert (await script.answer(b""))["resourceVersion"] == "5"


async def test_a_silent_watch_is_opened_again_where_it_stopped(watching):
    script, store, _ = watching(Pacing(silence=0.2, first_retry=0.01))
    await script.answer(page(5))
    await script.requests.get()
    while not store.get("a"):
        request, answer = await script.requests.get()
        assert request.query["resourceVersion"] in ("5", "6")
        if not answer.done():
            answer.set_result(web.Response(body=event("ADDED", thing("a", 6))))


async def test_a_kind_without_its_crd_is_empty_until_it_appears(watching):
    script, store, informer = watching()
    await script.answer(b"404 page not found", 404)
    await informer.synced.wait()
    await script.answer(page(5, thing("a", 1)))
    await eventually(lambda: store.get("a"))
    for _ in ("watch", "list"):
        await script.answer(b"404 page not found", 404)
    await eventually(lambda: not store.get("a"))


async def test_a_forbidden_kind_is_not_taken_for_empty(watching):
    script, _, informer = watching()
    await script.answer({"message": "things is forbidden"}, 403)
    await eventually(lambda: informer.problem)
    assert (informer.problem, informer.synced.is_set()) == ("things is forbidden (HTTP 403)", False)


async def test_a_bad_object_or_listener_does_not_stop_the_rest(watching):
    script, store, informer = watching()
    store.subscribe(lambda *_: 1 / 0)
    await script.answer(page(5, thing("bad", 1, colour=7), thing("good", 2)))
    await informer.synced.wait()
    assert list(store) == ["red"]
    assert store.unreadable == {"bad": "colour must be a string, not an integer"}


async def test_the_watch_does_not_set_back_an_object_that_was_read_directly(watching):
    script, store, informer = watching()
    await script.answer(page(5))
    _, watch = await script.requests.get()
    await asyncio.gather(informer.refresh("a", 60), script.answer(thing("a", 8, "blue")))
    watch.set_result(
        web.Response(body=event("ADDED", thing("a", 6)) + event("ADDED", thing("b", 7)))
    )
    await eventually(lambda: store.get("b"))
    assert store.get("a") == "blue"

    await script.answer(event("DELETED", thing("a", 9)))
    await script.requests.get()
    await asyncio.gather(informer.refresh("a", 60), script.answer(thing("a", 8, "blue")))
    assert store.get("a") is None


async def test_calls_that_hang_in_one_namespace_leave_connections_for_another(watching):
    paths = ["/api/v1/namespaces/slow/pods/p"] * (CONNECTIONS + 1)
    hanging = [asyncio.create_task(watching.client.get(path, timeout=600)) for path in paths]
    unanswered = [await watching.script.requests.get() for _ in range(CALLS_PER_NAMESPACE)]
    reading = watching.client.get("/api/v1/namespaces/other/pods/p")
    assert (await asyncio.gather(reading, watching.script.answer({"a": 1})))[0] == {"a": 1}
    for task in hanging:
        task.cancel()
    for _, answer in unanswered:
        answer.cancel()


@pytest.mark.parametrize("content", [None, "", "clusters: [", "just: text"])
async def test_an_unusable_kubeconfig_is_named_in_one_line(tmp_path, content):
    file = tmp_path / "config"
    if content is not None:
        file.write_text(content)
    with pytest.raises(CredentialsError, match=rf"\Akubeconfig {file}: .+\Z"):
        await connect(file).__aenter__()
