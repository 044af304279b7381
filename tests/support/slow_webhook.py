"""An admission webhook on loopback that admits everything, late."""

import asyncio
import base64
import contextlib
import itertools
import ssl

from aiohttp import web

from extender.sandbox import objects
from extender.sandbox.process import free_port
from tests.support.certificates import certificates
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
PROBE = "webhook-probe"


class SlowWebhook:
    def __init__(self, delay):
        self.delay = delay
        self.counting = asyncio.Event()
        """Clear it to keep a write's delay from starting to run."""
        self.counting.set()
        self.delayed = []
        """The claim of each write that is waiting now."""
        self.probed = False

    async def review(self, request):
        review = await request.json()
        asked = review.pop("request")
        if asked["name"] == PROBE:
            self.probed = True
        else:
            self.delayed.append(asked["name"])
            try:
                await self.counting.wait()
                await asyncio.sleep(self.delay)
            finally:
                self.delayed.remove(asked["name"])
        return web.json_response({**review, "response": {"uid": asked["uid"], "allowed": True}})


def _configuration(port, authority, annotation):
    def has_it(claim):
        annotations = f"{claim}.metadata.annotations"
        return f"(has({annotations}) && '{annotation}' in {annotations})"

    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    webhook = {
        "name": "slow.example.com",
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}/",
            "caBundle": base64.b64encode(authority.read_bytes()).decode(),
        },
        "rules": [{**rule, "resources": ["persistentvolumeclaims"]}],
        "matchConditions": [
            {"name": "adds-it", "expression": f"{has_it('object')} && !{has_it('oldObject')}"}
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        # The API server still calls it for a moment after the configuration is deleted.
        "failurePolicy": "Ignore",
    }
    return {"metadata": {"name": "slow"}, "webhooks": [webhook]}


async def _until_called(api, webhook, annotation):
    await api.create(objects.claim(PROBE, "1Gi"))
    values = itertools.cycle(["probe", None])

    async def called():
        await api.patch(CLAIM, PROBE, {"metadata": {"annotations": {annotation: next(values)}}})
        return webhook.probed

    await eventually(called, "the API server to call the webhook")
    await api.delete(CLAIM, PROBE)


@contextlib.asynccontextmanager
async def slow_claim_writes(api, folder, annotation, delay):
    """Delays each write that adds the annotation to a claim. Enter it before the extender runs."""
    keys, port, webhook = certificates(folder / "webhook"), free_port(), SlowWebhook(delay)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    app = web.Application()
    app.router.add_post("/", webhook.review)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        await api.call("POST", CONFIGURATIONS, _configuration(port, keys / "ca.crt", annotation))
        stack.push_async_callback(api.call, "DELETE", f"{CONFIGURATIONS}/slow")
        await _until_called(api, webhook, annotation)
        yield webhook
