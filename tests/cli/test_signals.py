"""SIGTERM at each stage of start-up.

Status 0 shows that a handler ran. The default action would give -15 here, and nothing at all in a
container's first process.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sysconfig
from pathlib import Path

import orjson
import pytest

from extender.sandbox.process import free_port
from tests.support.waiting import eventually

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()
ENTRY_POINT = orjson.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
PROMPTLY = 5
"""Below the time limits of the calls that could be waited for."""
SERVERS = ["serve", "ironcore serve", "proxmox serve"]


@pytest.fixture
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


@pytest.fixture
def start(tmp_path, silent_server):
    """Starts a command as the image does, against a server that never answers."""
    url = f"https://127.0.0.1:{silent_server.getsockname()[1]}"
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (tmp_path / "kubeconfig").write_bytes(orjson.dumps(kubeconfig))
    (tmp_path / "token").write_text("user@pve!name=secret")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": "kubeconfig"}

    with contextlib.ExitStack() as stack:

        def start(command, *flags, **options):
            if "serve" in command:
                flags += (f"--listen=127.0.0.1:{free_port()}",)
            if "proxmox" in command:
                flags += (f"--url={url}", "--token-file=token")
            words = [*ENTRY_POINT, *command.split(), *flags]
            process = subprocess.Popen(words, cwd=tmp_path, env=environment, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.mark.parametrize(
    ("command", "status"), [*((each, 0) for each in SERVERS), ("doctor", 128 + signal.SIGTERM)]
)
def test_before_python_has_started(start, command, status):
    def already_pending():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)

    assert start(command, preexec_fn=already_pending).wait(30) == status


@pytest.mark.parametrize("command", SERVERS)
@pytest.mark.parametrize("file", ["settings", "credentials"])
async def test_while_a_file_is_slow_to_read(start, tmp_path, command, file):
    if file == "credentials":
        file = "token" if "proxmox" in command else "kubeconfig"
    (tmp_path / "settings").touch()
    (tmp_path / file).unlink()
    os.mkfifo(tmp_path / file)
    process = start(command, "--config=settings")

    def is_being_read():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return os.open(tmp_path / file, os.O_WRONLY | os.O_NONBLOCK)

    def is_asleep():
        """Python would not handle a signal that came between its open and its read."""
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "S"

    with os.fdopen(await eventually(is_being_read), "wb"):
        await eventually(is_asleep)
        process.terminate()
        assert process.wait(PROMPTLY) == 0


@pytest.mark.parametrize("command", SERVERS)
def test_while_the_api_does_not_answer(start, silent_server, command):
    process = start(command)
    with silent_server.accept()[0]:
        process.terminate()
        assert process.wait(PROMPTLY) == 0
