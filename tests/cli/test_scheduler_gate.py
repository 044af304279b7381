import asyncio
import os
import shutil
import subprocess

import orjson
import pytest

from extender.errors import CommandError
from extender.server import scheduler_gate
from extender.server.scheduler_gate import SchedulerGate
from extender.server.tls import RotatingTls
from tests.support.certificates import certificates


class Pod:
    """The files that the two containers share."""

    def __init__(self, folder):
        self.config, self.pipe, self.tls = folder / "config", folder / "pipe", folder / "tls"
        self.cause, self.asked = "", asyncio.Event()
        os.mkfifo(self.pipe)
        certificates(self.tls)

    def _not_ready(self):
        self.asked.set()
        return self.cause

    def gate(self):
        ca, certificate, key = (self.tls / n for n in ("ca.crt", "server.crt", "server.key"))
        files = {
            "caFile": ca,
            "certFile": self.tls / "client.crt",
            "keyFile": self.tls / "client.key",
        }
        entry = {"urlPrefix": "https://127.0.0.1:8888", "tlsConfig": files}
        self.config.write_bytes(orjson.dumps({"extenders": [entry]}, default=str))
        tls = RotatingTls(certificate, key, ca)
        return SchedulerGate(self.config, self.pipe, self._not_ready, tls, 8888)

    async def start_scheduler(self):
        return await asyncio.wait_for(asyncio.to_thread(self.pipe.read_bytes), 30)

    async def polled(self, times):
        for _ in range(times):
            self.asked.clear()
            await self.asked.wait()


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler_gate, "POLL_INTERVAL", 0.001)
    pod = Pod(tmp_path)
    yield pod
    os.close(os.open(pod.pipe, os.O_RDWR))  # Frees the thread of a test that failed.


async def test_a_start_gets_one_copy_and_only_while_we_are_ready(pod):
    gate = pod.gate()
    assert gate.not_ready() == "the extender is starting"
    pod.cause = "still listing"
    reader = os.open(pod.pipe, os.O_RDONLY | os.O_NONBLOCK)
    async with gate.open():
        await pod.polled(3)
        assert (os.read(reader, 9999), gate.not_ready()) == (b"", "still listing")
        pod.cause = ""
        await pod.polled(3)
        assert (os.read(reader, 9999), gate.not_ready()) == (pod.config.read_bytes(), "")
        assert await pod.start_scheduler() == pod.config.read_bytes()
    os.close(reader)
    assert gate.not_ready() == "the extender is stopping"


async def test_a_new_ca_is_noticed_across_a_restart_of_the_extender(pod, tmp_path):
    async with pod.gate().open():
        await pod.start_scheduler()
    shutil.copytree(certificates(tmp_path / "new"), pod.tls, dirs_exist_ok=True)
    gate = pod.gate()
    async with gate.open():
        assert "must restart to load the new CA" in gate.not_ready()
        await pod.start_scheduler()
        assert gate.not_ready() == ""


def renew(folder, name, *extensions):
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -CA ca.crt"
    words += f" -CAkey ca.key -subj /CN=127.0.0.1 -keyout {name}.key -out {name}.crt"
    words += "".join(f" -addext {each}" for each in ("basicConstraints=CA:FALSE", *extensions))
    subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("name", "extensions", "words"),
    [
        ("server", ["subjectAltName=IP:127.0.0.1"], ""),
        ("client", [], ""),
        ("server", [], "not valid for '127.0.0.1'"),
        ("client", ["extendedKeyUsage=serverAuth"], "purpose"),
    ],
)
async def test_a_renewed_certificate_needs_no_restart_but_must_work(pod, name, extensions, words):
    gate = pod.gate()
    async with gate.open():
        await pod.start_scheduler()
        assert gate.not_ready() == ""
        renew(pod.tls, name, *extensions)
        assert (words in gate.not_ready(), bool(gate.not_ready())) == (True, bool(words))


def test_a_plain_file_is_not_taken_for_the_pipe(pod):
    pod.pipe.unlink()
    pod.pipe.touch()
    with pytest.raises(CommandError, match="is not a named pipe"):
        pod.gate()
