import json
import ssl

import pytest
from yarl import URL

from extender.kube.credentials import LEAST_PAUSE, REREAD_AFTER, Access
from extender.kube.kubeconfig import Target
from extender.kube.proxies import proxy_for
from tests.support.certificates import certificates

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
    assert proxy == (None if direct else "http://proxy.invalid:3128")
