"""We and the real kubectl read the same files, and a server on loopback says what each sent."""

import asyncio
import base64
import json
import os
import ssl
import subprocess

import orjson
import pytest
from aiohttp import web

from extender.kube.client import ApiError, CredentialsError, connect
from tests.support.certificates import certificates
from tests.support.relay import HttpProxy, SocksProxy

VERSION = "client.authentication.k8s.io/v1"
SIGNED = {"client-certificate": "keys/client.crt", "client-key": "keys/client.key"}


def described(request):
    certificate = request.get_extra_info("peercert")
    return {
        "cluster": request.match_info["cluster"],
        "client": certificate and certificate["subject"][0][0][1],
        "compressed": "gzip" in request.headers.get("Accept-Encoding", ""),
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

    def application():
        app = web.Application()
        app.router.add_get("/{cluster}/{rest:.*}", note)
        return app

    server = await aiohttp_server(application(), ssl=tls)
    plain = await aiohttp_server(application())

    def write(file, name="main", user=None, cluster=(), **changes):
        cluster = {
            "server": f"https://127.0.0.1:{server.port}/{file}",
            "certificate-authority": "keys/ca.crt",
            **dict(cluster),
        }
        config = {
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user or {"token": file}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        (tmp_path / file).write_bytes(orjson.dumps(config | changes))

    write.port, write.plain_port, write.tls = server.port, plain.port, tls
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
            "compressed": True,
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


@pytest.fixture
def plugin(tmp_path):
    """Appends what it is told to the file `told`, and issues the token in $ISSUE."""
    answer = {"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "%s"}}
    (tmp_path / "login").write_text(
        f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> {tmp_path}/told\n'
        f"printf '{json.dumps(answer)}' $ISSUE\n"
    )
    (tmp_path / "login").chmod(0o700)
    env = [{"name": "ISSUE", "value": "issued"}]
    return {"apiVersion": VERSION, "command": "./login", "interactiveMode": "Never", "env": env}


@pytest.mark.parametrize("provide", [True, False])
async def test_a_plugin_is_told_of_the_cluster_if_it_asks(write, sent, plugin, tmp_path, provide):
    extensions = [
        {"name": "client.authentication.k8s.io/exec", "extension": {"audience": ["a"]}},
        {"name": "other", "extension": {"b": 1}},
    ]
    async with SocksProxy(write.port) as proxy:
        cluster = {"proxy-url": f"socks5://127.0.0.1:{proxy.port}", "disable-compression": True}
        cluster |= {"extensions": extensions, "tls-server-name": "127.0.0.1"}
        write("file", user={"exec": plugin | {"provideClusterInfo": provide}}, cluster=cluster)
        found = await sent("file")
    assert (found["headers"], found["compressed"]) == (["authorization: Bearer issued"], False)
    ours, theirs = map(json.loads, filter(None, (tmp_path / "told").read_text().splitlines()))
    assert ours == theirs
    assert ("cluster" in ours["spec"]) == provide


@pytest.mark.parametrize(
    ("user", "headers"),
    [
        ({"token": "own"}, ["authorization: Bearer own"]),
        ({"token": "own", "tokenFile": "absent"}, ["authorization: Bearer own"]),
        ({"username": "me"}, ["authorization: Basic bWU6"]),
        ({"username": "me", "password": "1:30"}, ["authorization: Basic bWU6MTozMA=="]),
        (SIGNED, []),
    ],
)
async def test_a_user_s_own_credentials_beat_its_plugin(write, sent, plugin, user, headers):
    write("file", user=user | {"exec": plugin})
    assert (await sent("file"))["headers"] == headers


async def test_no_secret_is_sent_over_plain_http(write, sent):
    cluster = {"server": f"http://127.0.0.1:{write.plain_port}/plain"}
    write("file", user={"token": "secret", "as": "viewer"}, cluster=cluster)
    assert (await sent("file"))["headers"] == ["impersonate-user: viewer"]


async def test_a_file_is_parsed_as_kubectl_parses_it(write, sent, tmp_path):
    write("file", user={"username": "me", "password": "PASSWORD"})
    text = (file := tmp_path / "file").read_text()
    file.write_text(json.dumps(json.loads(text), indent="\t"))
    assert (await sent("file"))["cluster"] == "file"
    file.write_text("---\n" + text.replace('"PASSWORD"', " 1:30"))
    assert (await sent("file"))["headers"] == ["authorization: Basic bWU6MTozMA=="]


@pytest.mark.parametrize("login", ["", "me:p%40ss@"])
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_a_proxy_is_spoken_to_in_its_own_protocol(write, sent, scheme, login):
    kind = SocksProxy if scheme == "socks5" else HttpProxy
    async with kind(write.port, write.tls if scheme == "https" else None) as proxy:
        write(
            "file", user=SIGNED, cluster={"proxy-url": f"{scheme}://{login}127.0.0.1:{proxy.port}"}
        )
        assert (await sent("file"))["client"] == "keys"
    assert proxy.asked == [(login and "me:p@ss", f"127.0.0.1:{write.port}")] * 2


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
async def test_a_socks_proxy_from_the_environment_resolves_the_name(
    write, sent, monkeypatch, scheme, shared_plane
):
    if scheme == "socks5h" and shared_plane.version < (1, 32):
        pytest.skip("this kubectl does not know the scheme")
    cluster = {"server": "https://api.invalid:6443/far", "certificate-authority": ""}
    write("file", cluster=cluster | {"insecure-skip-tls-verify": True})
    async with SocksProxy(write.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", "other.invalid")
        assert (await sent("file"))["cluster"] == "far"
    assert proxy.asked == [("", "api.invalid:6443")] * 2


async def test_a_certificate_is_verified_through_a_socks_proxy(write, tmp_path, heard):
    async with SocksProxy(write.port) as proxy:
        address = f"socks5://127.0.0.1:{proxy.port}"
        write("file", cluster={"server": "https://api.invalid/far", "proxy-url": address})
        async with connect(tmp_path / "file") as client:
            with pytest.raises(ApiError, match="certificate verify failed"):
                await client.get("/version")
    assert not heard


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_s_failure_does_not_show_its_password(write, tmp_path, scheme):
    proxy = HttpProxy(write.port)
    proxy.status = "407 Proxy Authentication Required"
    async with proxy:
        port = proxy.port if scheme == "http" else write.plain_port  # Which knows no SOCKS.
        write("file", cluster={"proxy-url": f"{scheme}://me:hunter2@127.0.0.1:{port}"})
        async with connect(tmp_path / "file") as client:
            with pytest.raises(ApiError, match="cannot reach the API server") as failure:
                await client.get("/version")
    assert "hunter2" not in str(failure.value)


DATA = base64.b64encode(b"data").decode()
EXEC = {"apiVersion": VERSION, "command": "true", "interactiveMode": "Never"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cluster": {"proxy-url": "socks4://127.0.0.1:1"}}, "proxy-url must be an http://"),
        ({"cluster": {"proxy-url": "127.0.0.1:1"}}, "proxy-url must be an http://"),
        ({"cluster": {"insecure-skip-tls-verify": True}}, "skip-tls-verify are both set"),
        ({"cluster": {"insecure-skip-tls-verify": "false"}}, "must be a boolean"),
        ({"cluster": {"certificate-authority-data": DATA}}, "authority-data are both set"),
        ({"user": {"token": "t", "username": "me"}}, "token and username are both set"),
        ({"user": {"token": "t", "as-groups": ["a"]}}, "as-groups is set without as"),
        ({"user": {"client-certificate": "keys/client.crt"}}, "is set without client-key"),
        ({"user": {"auth-provider": {"name": "azure"}}}, "auth-provider azure is not supported"),
        ({"user": {"auth-provider": {"name": "gcp"}}}, "auth-provider gcp is not supported"),
        ({"user": {"exec": EXEC}}, "did not print JSON"),
        ({"user": {"exec": EXEC | {"command": "false"}}}, "false failed with exit code 1"),
        ({"user": {"exec": EXEC | {"command": "./no", "installHint": "Get it."}}}, "Get it."),
        ({"user": {"exec": EXEC | {"interactiveMode": "Always"}}}, "not a terminal"),
        ({"users": [{"name": "main", "user": {"token": "t"}}] * 2}, "two users named main"),
    ],
)
async def test_what_kubectl_refuses_is_refused(write, programs, tmp_path, heard, changes, words):
    write("file", **changes)
    with pytest.raises(CredentialsError, match=words):
        async with connect(tmp_path / "file"):
            pass
    flags = [f"--kubeconfig={tmp_path}/file", f"--cache-dir={tmp_path}/cache"]
    command = [programs / "kubectl", "version", *flags]
    assert (await asyncio.to_thread(subprocess.run, command, capture_output=True)).returncode
    assert not heard
