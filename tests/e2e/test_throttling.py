"""An admission webhook makes the real API server answer with 429 and `Retry-After`."""

import asyncio
import base64
import json
import ssl

import pytest
from aiohttp import web

from extender.sandbox import objects
from extender.sandbox.outcomes import placed
from tests.support.certificates import certificates
from tests.support.kubectl import kubectl
from tests.support.waiting import eventually

KIND = "ValidatingWebhookConfiguration"


@pytest.fixture
async def throttled(cluster, aiohttp_server, tmp_path):
    """The Bindings that the webhook has seen. It refuses the first two."""
    seen, dry_runs = [], []

    async def review(request):
        asked = (await request.json())["request"]
        (dry_runs if asked["dryRun"] else seen).append(asked["name"])
        response = {"uid": asked["uid"], "allowed": asked["dryRun"] or len(seen) > 2}
        if not response["allowed"]:
            response["status"] = {"code": 429, "details": {"retryAfterSeconds": 1}}
        kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return web.json_response(kind | {"response": response})

    keys, app = certificates(tmp_path / "keys"), web.Application()
    app.router.add_post("/", review)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    server = await aiohttp_server(app, ssl=tls)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    webhook = {
        "name": "throttle.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [rule | {"resources": ["pods/binding", "configmaps"]}],
        "clientConfig": {
            "url": str(server.make_url("/")),
            "caBundle": base64.b64encode((keys / "ca.crt").read_bytes()).decode(),
        },
    }
    config = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": KIND}
    config |= {"metadata": {"name": "throttle"}, "webhooks": [webhook]}
    (file := tmp_path / "webhook.json").write_text(json.dumps(config))
    kubectl(cluster.plane, "create", "-f", file)

    async def in_force():
        probe = "create", "configmap", "probe", "--dry-run=server"
        await asyncio.to_thread(kubectl, cluster.plane, *probe)
        return dry_runs

    try:
        await eventually(in_force, "the webhook to be called")
        yield seen
    finally:
        kubectl(cluster.plane, "delete", KIND, "throttle")


async def test_a_throttled_binding_is_made_in_the_same_attempt(cluster, throttled):
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("data", objects.GIB, ["n0"])
    await cluster.start()
    await cluster.api.create(objects.pod("data", "data"))
    assert await placed(cluster.api, "data") == "n0"
    assert throttled == ["data"] * 3
    assert "cannot bind" not in cluster.extender.log.read_text()
