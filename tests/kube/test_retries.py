"""The client against a stand-in API server that answers as each test lists."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from extender.kube import retries
from extender.kube.client import ApiError, connect
from extender.kube.retries import retries_within

PATH = "/api/v1/namespaces/a/pods/p"
PATCH = {"metadata": {"uid": "u", "resourceVersion": "7"}}
HANG_UP = (None, None)


@pytest.fixture
async def api(aiohttp_server, tmp_path, monkeypatch):
    """`replies` are statuses with their Retry-After; 200 follows. Pauses take no real time."""
    api = SimpleNamespace(replies=[], requests=[], pauses=[])

    async def answer(request):
        api.requests.append((request.method, request.path_qs, await request.read()))
        status, after = api.replies.pop(0) if api.replies else (200, None)
        if not status:
            request.transport.close()
        headers = {} if after is None else {"Retry-After": str(after)}
        return web.Response(text='{"items": []}\n', status=status or 200, headers=headers)

    async def sleep(seconds):
        api.pauses.append(seconds)

    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(retries, "_now", lambda: sum(api.pauses))
    app = web.Application()
    app.router.add_route("*", "/{rest:.*}", answer)
    server = await aiohttp_server(app)
    (file := tmp_path / "kubeconfig").write_text(
        f"clusters: [{{name: c, cluster: {{server: '{server.make_url('')}'}}}}]\n"
        "contexts: [{name: c, context: {cluster: c}}]\n"
        "current-context: c\n"
    )
    async with connect(file) as api.client:
        yield api


async def watch(client):
    return [event async for event in client.watch(PATH, {"resourceVersion": "7"}, 60)]


READS = {
    "get": lambda client: client.get(PATH),
    "list": lambda client: client.list_page(PATH, {"continue": "c"}, 60, asyncio.Queue().put),
    "watch": watch,
    "time": lambda client: client.time(),
}
WRITES = {
    "binding": lambda client: client.create(f"{PATH}/binding", PATCH),
    "merge patch": lambda client: client.merge_patch(PATH, PATCH),
    "strategic patch": lambda client: client.strategic_patch(PATH, PATCH),
    "JSON patch": lambda client: client.json_patch(PATH, [{"op": "test", "path": "/a"}]),
}
CALLS = READS | WRITES


async def failure_of(call):
    with pytest.raises(ApiError) as failure:
        await call
    return failure.value


@pytest.mark.parametrize("call", CALLS)
async def test_the_same_request_is_sent_again_after_the_pause_asked_for(api, call):
    api.replies = [(429, 1), (503, 2)]
    assert await CALLS[call](api.client)
    assert api.pauses == [1, 2]
    assert api.requests == [api.requests[0]] * 3


@pytest.mark.parametrize(
    "reply",
    [(429, None), (500, None), (409, 1), (403, 1), (429, "1.5"), (429, "9" * 5000), (429, "soon")],
    ids=lambda reply: str(reply)[:20],
)
async def test_no_other_reply_is_retried(api, reply):
    api.replies = [reply]
    assert (await failure_of(api.client.create(PATH, PATCH))).status == reply[0]
    assert len(api.requests) == 1


async def test_there_are_at_most_ten_retries(api):
    api.replies = [(429, 0)] * 20
    assert (await failure_of(api.client.get(PATH))).status == 429
    assert len(api.requests) == 11


@pytest.mark.parametrize("call", [*WRITES, "get", "watch"])
async def test_no_retry_passes_the_time_limit_and_the_caller_learns_the_pause(api, call):
    api.replies = [(429, 3)] * 20
    failure = await failure_of(CALLS[call](api.client))
    assert (failure.status, failure.retry_after, api.pauses) == (429, 3, [3, 3])


async def test_a_shorter_limit_holds_too(api):
    api.replies = [(429, 1)] * 20
    await failure_of(api.client.get(PATH, timeout=2))
    assert api.pauses == [1]


async def test_several_requests_can_share_a_deadline(api):
    api.replies = [(429, 3), (200, None), (429, 3), (429, 3)]
    with retries_within(5):
        await api.client.merge_patch(PATH, PATCH)
        assert (await failure_of(api.client.create(PATH, PATCH))).status == 429
    assert await api.client.create(PATH, PATCH)
    assert api.pauses == [3, 3]


@pytest.mark.parametrize(
    ("first", "last", "raised"),
    [(504, 422, 504), (504, 429, 504), (500, 403, 500), (504, 409, 409), (429, 422, 422)],
)
async def test_a_write_that_may_have_landed_is_not_reported_as_refused(api, first, last, raised):
    api.replies = [(first, 1), (429, 1), (last, None)]
    assert (await failure_of(api.client.merge_patch(PATH, PATCH))).status == raised


@pytest.mark.parametrize("call", READS)
async def test_a_read_is_sent_again_when_the_server_hangs_up(api, call):
    api.replies = [HANG_UP] * 3  # aiohttp may repeat one by itself.
    assert await READS[call](api.client)
    assert set(api.pauses) == {1}


@pytest.mark.parametrize("call", WRITES)
async def test_a_write_is_not(api, call):
    api.replies = [HANG_UP]
    assert "cannot reach the API server" in str(await failure_of(WRITES[call](api.client)))
    assert len(api.requests) == 1
