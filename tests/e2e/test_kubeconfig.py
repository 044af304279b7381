"""We and the real kubectl read the same files, and a server on loopback says what each sent."""

import asyncio
import json
import os
import ssl
import subprocess

import orjson
import pytest
from aiohttp import web

from extender.kube.client import CredentialsError, connect
from tests.support.certificates import certificates


def described(request):
    certificate = request.get_extra_info("peercert")
    return {
        "cluster": request.match_info["cluster"],
        "client": certificate and certificate["subject"][0][0][1],
        "headers": sorted(
            f"{key.lower()}: {value}"
            for key, value in request.headers.items()
            if key.startswith(("Authorization", "Impersonate"))
        ),
    }


@pytest.fixture
def heard():
    return []


@pytest.fixture
async def write(aiohttp_server, tmp_path, heard):
    """Writes a file whose entries are all named `name`. The CA has no keyUsage."""
    keys = certificates(tmp_path / "keys", key_usage=False)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys / "ca.crt")
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    tls.verify_mode = ssl.CERT_OPTIONAL
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT

    async def note(request):
        heard.append(described(request))
        return web.json_response({"gitVersion": "v1.34.3"})

    app = web.Application()
    app.router.add_get("/{cluster}/{rest:.*}", note)
    server = await aiohttp_server(app, ssl=tls)

    def write(file, name="main", user=None, **changes):
        cluster = {
            "server": f"https://127.0.0.1:{server.port}/{file}",
            "certificate-authority": "keys/ca.crt",
        }
        config = {
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user or {"token": file}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        (tmp_path / file).write_bytes(orjson.dumps(config | changes))

    return write


@pytest.fixture
def sent(programs, tmp_path, monkeypatch, heard):
    async def sent(*files):
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / each) for each in files))
        async with connect(None, as_a_person=True) as client:
            await client.get("/version")
        command = [programs / "kubectl", "version", f"--cache-dir={tmp_path}/cache"]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
        ours, theirs = heard
        heard.clear()
        assert ours == theirs
        return ours

    return sent


async def test_the_first_file_that_sets_a_value_wins(write, sent, tmp_path):
    (tmp_path / "empty").touch()
    write("nulls", clusters=None, users=None, contexts=None, **{"current-context": ""})
    write("staging")
    write("prod")
    write("other", "other")
    for files in (
        ["empty", "staging", "prod"],
        ["absent", "nulls", "staging", "other"],
        ["staging", "other", "prod", "staging"],
    ):
        assert await sent(*files) == {
            "cluster": "staging",
            "client": None,
            "headers": ["authorization: Bearer staging"],
        }


async def test_a_context_s_parts_can_be_in_different_files(write, sent):
    write("choice", "other", clusters=[], users=[], contexts=[])
    write("person", "other", clusters=[])
    write("main")
    write("place", "other")
    found = await sent("choice", "person", "main", "place")
    assert (found["cluster"], found["headers"]) == ("place", ["authorization: Bearer person"])


async def test_as_impersonates(write, sent):
    extra = {"example.com/scope": ["read", "list"]}
    user = {"token": "t", "as": "viewer", "as-groups": ["a", "b"], "as-user-extra": extra}
    write("file", user=user)
    headers = (await sent("file"))["headers"]
    assert {"impersonate-user: viewer", "impersonate-group: a", "impersonate-group: b"} < {*headers}


async def test_paths_and_a_plugin_are_found_beside_the_file(write, sent, tmp_path):
    version = "client.authentication.k8s.io/v1beta1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "issued"}}
    (tmp_path / "login").write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
    (tmp_path / "login").chmod(0o700)
    (tmp_path / "token").write_text("stored\n")
    write("plugin", user={"exec": {"apiVersion": version, "command": "./login"}})
    write("stored", user={"tokenFile": "token"})
    write("signed", user={"client-certificate": "keys/client.crt", "client-key": "keys/client.key"})
    assert (await sent("plugin"))["headers"] == ["authorization: Bearer issued"]
    assert (await sent("stored"))["headers"] == ["authorization: Bearer stored"]
    assert (await sent("signed"))["client"] == "keys"


async def test_a_missing_context_is_an_error_and_never_another_cluster(write, tmp_path):
    write("file", **{"current-context": "gone"})
    with pytest.raises(CredentialsError, match="there is no context gone"):
        async with connect(tmp_path / "file"):
            pass
