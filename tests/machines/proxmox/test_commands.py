"""`extender proxmox` as people run it."""

import asyncio
import io
import os
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp
import orjson
import pytest

from extender.cli.main import main
from extender.sandbox.process import Process, free_port
from tests.support.proxmox import TOKEN, StandInProxmox
from tests.support.waiting import eventually

MANUAL = (Path(__file__).parents[3] / "docs/proxmox.md").read_text()
WEB = ["web", "--cores=1", "--memory-mib=1024"]


@pytest.fixture(autouse=True)
def environment(pve, tmp_path, monkeypatch):
    pve.node("pve1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("EXTENDER_PROXMOX_TOKEN", TOKEN)
    monkeypatch.setattr("extender.cli.logs.configure", lambda _: None)


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the command's output, and the line that it failed with."""

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Only the main thread may call it.

    async def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        failure = ""
        try:
            await asyncio.to_thread(main, ["proxmox", *map(str, arguments)])
        except SystemExit as stop:
            failure = str(stop.code).removeprefix("extender: ")
        # Without its configuration, the log goes to standard output.
        lines = [each for each in capsys.readouterr().out.splitlines() if "[info " not in each]
        return "\n".join(line.rstrip() for line in lines), failure

    return run


@pytest.fixture(params=["server", "direct"])
async def either(request, pve, start):
    if request.param == "direct":
        return f"--url={pve.url}"
    return f"--server={(await start()).client.make_url('/')}"


@pytest.fixture
def certificate(tmp_path):
    files = tmp_path / "tls.crt", tmp_path / "tls.key"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=pve"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


async def test_the_manual_s_example(pve, run, either):
    pve.node("pve2", 48 * 1024)
    pve.node("pve3", status="offline")
    db = [either, "--cores=4", "--memory-mib=16384", "--disk-gib=100", "--group=db"]
    assert await run("place", "db-1", *db) == ("db-1: node pve1, vmid 100, storage local-lvm", "")
    shown, _ = await run("place", "--name=db-2", *db, "--dry-run")
    assert f"```text\n{shown}\n```" in MANUAL
    assert "already has node pve1" in (await run("place", "db-1", *db, "--dry-run"))[0]

    listed = orjson.loads((await run("list", either, "-o", "json"))[0])["placements"]
    assert [each["name"] for each in listed] == ["db-1"]
    assert "db-1   default   pve1   100" in (await run("list", either))[0]
    assert await run("release", either, "db-1") == ("", "")
    assert "db-1" not in (await run("list", either))[0]


async def test_a_name_stays_text_through_the_client(run, either):
    name = "[red]a/../b?c#d%2F"
    assert (await run("place", either, name, *WEB[1:]))[0].startswith(f"{name}: node")
    assert name in (await run("list", either))[0]
    await run("release", either, name)
    assert name not in (await run("list", either))[0]


async def test_terraform_s_protocol(run, either):
    query = b'{"name":"web","cores":"2","memoryMiB":"512","group":"","allowedNodes":"pve1,pve2"}'
    shown, _ = await run("place", either, "-o", "terraform", "--vmid=500", stdin=query)
    assert orjson.loads(shown) == {"node": "pve1", "vmid": "500", "storage": "local-lvm"}
    assert await run("place", either, "-o", "terraform", "big", "--cores=17", "--memory-mib=1") == (
        "",
        "no node can take big (pve1: fewer CPUs than the VM's 17 vCPUs, so it cannot start there)",
    )


async def test_a_template_and_what_was_assumed_of_it(pve, either, capsys):
    pve.node("pve2", cpu=0)
    pve.template(9000, "pve1", scsi0="unseen:base")
    flags = ["--template", "9000", "--apart=web", "-o", "terraform"]
    await asyncio.to_thread(main, ["proxmox", "place", either, *WEB, *flags])
    shown = capsys.readouterr()
    assert '"node": "pve1"' in shown.out
    assert "note" not in shown.out
    assert shown.err.startswith("note: template 9000 can be cloned only on pve1: the API token")


@pytest.mark.parametrize(
    ("storage", "full", "words"),
    [("local-lvm", "false", "a linked clone will do"), ("zfs", "true", "the clone must be full")],
)
async def test_every_output_says_how_to_clone(pve, run, either, storage, full, words):
    pve.storage("pve1", "zfs", 100)
    pve.template(9000, "pve1", scsi0="local-lvm:base")
    pve.ha_rule("here", nodes="pve1")
    place = ["place", either, *WEB, "--template=9000", f"--storage={storage}", "--ha-rules=here"]
    assert words in (await run(*place))[0]
    assert orjson.loads((await run(*place, "-o", "terraform"))[0])["fullClone"] == full
    assert orjson.loads((await run(*place, "-o", "json"))[0])["fullClone"] is (full == "true")


async def test_a_refusal_as_a_table_and_as_json(run, either):
    big = ["place", either, "big", "--cores=1", "--memory-mib=999999"]
    shown, failure = await run(*big)
    assert failure == "no node can take big"
    assert "Waits for free memory" in shown
    shown, failure = await run(*big, "-o", "json")
    assert failure
    assert list(orjson.loads(shown)["nodes"]) == ["pve1"]


async def test_proxmox_s_certificate_is_verified(run, aiohttp_server, certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    secure = await StandInProxmox().serve(aiohttp_server, ssl=tls)
    secure.node("pve1")
    url = f"--url={secure.url}/#v1:0:18"
    assert "cannot verify" in (await run("place", url, *WEB))[1]
    assert not secure.calls
    assert "vmid 100" in (await run("place", url, *WEB, "--ca-file", certificate[0]))[0]


async def test_a_token_file_as_windows_saves_it(pve, run, tmp_path, monkeypatch):
    monkeypatch.delenv("EXTENDER_PROXMOX_TOKEN")
    place = ["place", f"--url={pve.url}", *WEB]
    assert "has no API token" in (await run(*place))[1]
    monkeypatch.setenv("EXTENDER_PROXMOX_TOKEN", "beaten by the flag")
    file = tmp_path / "token"
    file.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    assert "vmid 100" in (await run(*place, "--token-file", file))[0]
    for text, encoding in [(TOKEN, "utf-16"), (f"{TOKEN}\n{TOKEN}", "utf-8")]:
        file.write_text(text, encoding)
        failure = (await run(*place, "--token-file", file))[1]
        assert failure == f"the API token file {file} must be one line of UTF-8 text"


@pytest.mark.parametrize(
    ("arguments", "file", "cause"),
    [
        (["serve"], "", "there is no cluster"),
        (["place", *WEB], "", "give --server"),
        (["place", "web", "--cores=1"], "", "memoryMiB: Field required"),
        (["place", *WEB, "--url=https://pve.invalid"], "server: http://[::1]", "bypass the holds"),
        (["serve", "--url=http://pve.invalid:8006"], "", "must be https unless it is on loopback"),
        (["serve", "--url=pve.invalid:8006"], "", "must be a URL such as"),
        (["place", *WEB, "--maintenance-nodes=a"], "server: http://[::1]", "the server's setting"),
        (["serve", "--listen=:8891"], "", "callers need a bearer token"),
        (["serve"], "memoryAdjustmnt: 9", "did you mean memoryAdjustment?"),
        (["serve"], "tlsKeyFile: key", "TLS needs both"),
        (["serve"], "bearerToken: [hunter2]", "is wrong: Input should be a valid string"),
        (["serve"], "clusters: [{name: a}]", "each entry needs a name and a url"),
        (["serve"], "clusters: [{name: a, url: 'https://a', cafile: x}]", "did you mean caFile?"),
        (["serve"], "clusters: [{name: a, url: b, token: hunter2}]", "url of entry 1: must be a"),
        (["serve"], "clusters: [&a {name: a, url: 'https://a'}, *a]", "the same name"),
        (["serve", "--url=https://a/"], "clusters: [{name: a, url: 'https://a'}]", "the same url"),
        (["serve", "--url=https://a.invalid", "--ca-file=missing"], "", "cannot use CA file"),
        (["list", "--url=https://a.invalid", "--state=."], "", "cannot use state file"),
    ],
)
async def test_a_wrong_setting_stops_it_with_one_line(run, tmp_path, arguments, file, cause):
    (tmp_path / "settings.yaml").write_text(file)
    _, failure = await run(*arguments, "--config", tmp_path / "settings.yaml")
    assert cause in failure
    assert "hunter2" not in failure


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read plugin configuration"),
        ("filters: [NodeName]", "filters: must be a mapping"),
        ("filters: {NodeName: false}", "filters.NodeName: must be a mapping"),
        ("vmids: {Range: {enable: perhaps}}", "vmids.Range.enable: Input should be a valid bool"),
    ],
)
async def test_a_wrong_plugin_configuration(pve, run, tmp_path, text, cause):
    file = tmp_path / "plugins.yaml"
    if text:
        file.write_text(text)
    assert cause in (await run("list", f"--url={pve.url}", "--scheduler-plugin-config", file))[1]


async def test_a_server_that_is_not_ours(pve, run):
    assert "is not `extender proxmox serve`" in (await run("place", f"--server={pve.url}", *WEB))[1]
    await pve.server.close()
    assert "cannot reach" in (await run("place", f"--server={pve.url}", *WEB))[1]


async def test_placements_survive_kill_9_and_are_shared_with_shells(
    pve, run, tmp_path, certificate, monkeypatch
):
    port, state = free_port(), f"--state={tmp_path / 'state.db'}"
    settings = tmp_path / "settings.yaml"
    settings.write_text(
        f"url: {pve.url}\ntoken: '{TOKEN}'\nbearerToken: sesame\nlisten: 127.0.0.1:{port}\n"
        f"tlsCertFile: {certificate[0]}\ntlsKeyFile: {certificate[1]}\n"
    )
    command = [sys.executable, "-m", "extender", "proxmox"]
    server = Process("proxmox", [*command, "serve", f"--config={settings}", state], tmp_path)
    tls = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate[0]))
    url, bearer = f"https://127.0.0.1:{port}", {"Authorization": "Bearer sesame"}
    answers = {}

    async def ready():
        try:
            return (await session.get("/readyz")).ok
        except aiohttp.ClientError:
            return False

    async def ask(name):
        body = {"name": name, "cores": 1, "memoryMiB": 1024}
        answer = await (await session.post("/placements", json=body)).json()
        assert answers.setdefault(name, answer) == answer

    async def from_a_shell(name):
        shell = await asyncio.create_subprocess_exec(
            *(*command, "place", name, *WEB[1:], f"--url={pve.url}", state, "-o", "json"),
            stdout=subprocess.PIPE,
            env=os.environ,
        )
        answers[name] = orjson.loads((await shell.communicate())[0])

    names = [f"vm{number}" for number in range(50)]
    async with aiohttp.ClientSession(url, headers=bearer, connector=tls) as session:
        try:
            server.start()
            await server.wait_until(ready)
            burst = [asyncio.create_task(ask(name)) for name in names]
            await asyncio.wait(burst, return_when=asyncio.FIRST_COMPLETED)
            server.kill()
            await asyncio.gather(*burst, return_exceptions=True)
            assert answers
            server.start()
            await eventually(ready)
            shells = map(from_a_shell, ["shell1", "shell2", "shell3"])
            await asyncio.gather(*map(ask, names), *shells)

            remote = ["list", f"--server={url}", "--server-ca-file", certificate[0]]
            assert (await run(*remote))[1] == "the bearer token is missing or wrong"
            monkeypatch.setenv("EXTENDER_PROXMOX_BEARER_TOKEN", "sesame")
            assert "shell3" in (await run(*remote))[0]
        finally:
            server.kill()
    assert sorted(each["vmid"] for each in answers.values()) == list(range(100, 153))
    assert TOKEN not in server.log.read_text()


async def test_a_repeated_group_flag_adds_to_the_others(run, either):
    await run("place", either, *WEB, "--apart=a,b", "--apart=c")
    (listed,) = orjson.loads((await run("list", either, "-o", "json"))[0])["placements"]
    assert listed["needs"]["apart"] == ["a", "b", "c"]
