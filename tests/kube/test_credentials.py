import asyncio
import base64
import json
import os
import ssl

import pytest
from aiohttp import web
from yarl import URL

from extender.kube.credentials import LEAST_PAUSE, REREAD_AFTER, Access
from extender.kube.kubeconfig import Target, from_files
from extender.kube.proxies import proxy_for
from tests.support.certificates import certificates
from tests.support.waiting import eventually

VERSION = "client.authentication.k8s.io/v1beta1"


class Session:
    def __init__(self, user):
        self.now = 0.0
        self.access = Access(Target({"server": "https://127.0.0.1"}, user, ""), lambda: self.now)

    async def after(self, seconds):
        self.now += seconds
        return await self.access.current()

    async def token_after(self, seconds):
        return dict((await self.after(seconds)).headers)["Authorization"].removeprefix("Bearer ")


def issuing(file, **status):
    file.write_text(json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status}))
    return {"exec": {"apiVersion": VERSION, "command": "cat", "args": [str(file)]}}


async def test_a_rotated_token_file_is_read_again_and_a_missing_one_is_outlasted(tmp_path):
    (file := tmp_path / "token").write_text("first")
    session = Session({"tokenFile": str(file)})
    await session.access.load()
    file.write_text("second")
    assert await session.token_after(1) == "first"
    assert await session.token_after(REREAD_AFTER) == "second"
    file.unlink()
    assert await session.token_after(REREAD_AFTER) == "second"
    file.write_text("third")
    assert await session.token_after(LEAST_PAUSE) == "third"


async def test_a_plugin_runs_again_when_its_token_expires_or_is_refused(tmp_path):
    file = tmp_path / "answer"
    session = Session(issuing(file, token="first", expirationTimestamp="1970-01-01T01:00:00Z"))
    await session.access.load()
    issuing(file, token="second")
    assert await session.token_after(3000) == "first"
    assert await session.token_after(600) == "second"
    issuing(file, token="third")
    assert await session.token_after(10**6) == "second"
    session.access.were_refused()
    assert await session.token_after(0) == "third"


async def test_a_plugin_s_certificate_is_renewed(tmp_path):
    def issue(keys):
        return issuing(
            tmp_path / "answer",
            clientCertificateData=(keys / "client.crt").read_text(),
            clientKeyData=(keys / "client.key").read_text(),
            expirationTimestamp="1970-01-01T00:01:00Z",
        )

    session = Session(issue(certificates(tmp_path / "old")))
    await session.access.load()
    old = (await session.after(0)).tls
    assert not old.verify_flags & ssl.VERIFY_X509_STRICT
    assert (await session.after(60)).tls is old, "connections are kept while nothing changes"
    issue(certificates(tmp_path / "new"))
    assert (await session.after(60)).tls is not old


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("10.96.0.1", "example.com, 10.96.0.0/12", True),
        ("10.112.0.1", "10.96.0.0/12", False),
        ("[fd00::1]", "fd00::/8", True),
        ("api.example.com", "example.com", True),
        ("api.example.com", "EXAMPLE.com:6443", True),
        ("api.example.com", "example.com:443", False),
        ("example.com", ".example.com", False),
        ("notexample.com", "example.com", False),
        ("anything", "*", True),
        ("anything", "", False),
        ("127.0.0.1", "", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, direct):
    environ = {"HTTPS_PROXY": "proxy.invalid:3128", "no_proxy": no_proxy}
    proxy = proxy_for(URL(f"https://{host}:6443"), environ)
    assert proxy == (None if direct else URL("http://proxy.invalid:3128"))


def test_a_proxy_of_an_unknown_kind_is_refused_without_its_password():
    with pytest.raises(ValueError, match=r"^\$HTTPS_PROXY must be an http://, https:// or socks5"):
        proxy_for(URL("https://api.invalid"), {"https_proxy": "socks4://me:secret@proxy.invalid"})


def test_a_server_name_that_cannot_be_checked_through_socks_is_refused():
    cluster = {"server": "https://127.0.0.1", "proxy-url": "socks5://127.0.0.1:1"}
    with pytest.raises(ValueError, match="tls-server-name is not supported through a SOCKS"):
        Access(Target(cluster | {"tls-server-name": "kubernetes"}, {}, ""))


async def test_a_plugin_s_prompt_is_shown_and_a_cancelled_plugin_ends(tmp_path, capfd):
    script = f"echo Open this page >&2; echo $$ > {tmp_path}/pid; exec sleep 600"
    plugin = {"apiVersion": VERSION, "command": "sh", "args": ["-c", script]}
    loading = asyncio.create_task(Session({"exec": plugin}).access.load())
    await eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    assert "Open this page" in capfd.readouterr().err
    loading.cancel()
    await asyncio.wait([loading])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def jwt(expiry):
    claims = json.dumps({"exp": expiry, "name": "???>>>"})  # Encoded, it has - and _.
    return f"head.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.signature"


@pytest.fixture
async def oidc(aiohttp_server, tmp_path):
    """A kubeconfig, and a stand-in issuer that takes each refresh token once, in a form."""
    keys, used = certificates(tmp_path / "keys"), []

    async def discover(request):
        return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})

    async def renew(request):
        form = await request.post()
        if (form.get("client_id"), form["refresh_token"]) != ("me", f"r{len(used)}"):
            raise web.HTTPBadRequest
        used.append(form["refresh_token"])
        renewed = {"id_token": jwt(1000 * (len(used) + 1)), "refresh_token": f"r{len(used)}"}
        return web.json_response(renewed)

    app = web.Application()
    app.router.add_get("/.well-known/openid-configuration", discover)
    app.router.add_post("/token", renew)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    issuer = await aiohttp_server(app, ssl=tls)
    (file := tmp_path / "config").write_text(
        f"""# A comment that says r0s.
current-context: c
contexts: [{{name: c, context: {{cluster: c, user: u}}}}]
clusters: [{{name: c, cluster: {{server: "https://127.0.0.1"}}}}]
users:
- name: u
  user:
    auth-provider:
      name: oidc
      config:
        client-id: me
        idp-issuer-url: {issuer.make_url("/")}
        idp-certificate-authority: {keys}/ca.crt
        id-token: {jwt(1000)}
        refresh-token: "r0"
"""
    )
    file.chmod(0o600)
    return file, used


async def test_an_oidc_token_is_renewed_and_saved_for_kubectl(oidc):
    (file, used), session = oidc, Session({})
    before = file.read_text()
    session.access = Access(from_files([str(file)], None), lambda: session.now)
    await session.access.load()
    assert await session.token_after(900) == jwt(1000)
    assert await session.token_after(REREAD_AFTER) == jwt(2000)
    assert await session.token_after(1000) == jwt(3000)
    assert used == ["r0", "r1"]
    assert file.read_text() == before.replace(jwt(1000), jwt(3000)).replace('"r0"', '"r2"')
    assert file.stat().st_mode & 0o777 == 0o600


async def test_a_refresh_token_is_not_sent_to_an_unverified_issuer(oidc):
    file, used = oidc
    file.write_text(file.read_text().replace("idp-certificate-authority", "unused"))
    with pytest.raises(OSError, match="certificate verify failed"):
        await Access(from_files([str(file)], None), lambda: 5000).load()
    assert not used
