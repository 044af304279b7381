"""Child processes that never outlive us."""

import asyncio
import ctypes
import functools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

PR_SET_PDEATHSIG = 1
POLL_INTERVAL = 0.05


class SandboxError(Exception):
    """The sandbox cannot go on."""


_given_ports: set[int] = set()


def free_port() -> int:
    """A loopback port that we have not handed out before.

    It is left in TIME_WAIT, so for a minute the kernel gives it to no other process that asks for
    any port. A server with SO_REUSEADDR can still bind it.
    """
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
            with socket.create_connection(probe.getsockname()):
                probe.accept()[0].close()
        if port not in _given_ports:
            _given_ports.add(port)
            return port


async def until(condition: Callable[[], Awaitable[T | None]], what: str, timeout: float = 60) -> T:
    """Poll until the condition gives something true, and return that."""
    try:
        async with asyncio.timeout(timeout):
            while True:
                began = time.monotonic()
                if result := await condition():
                    return result
                # A costly look, such as a list of thousands of pods, must not starve the cluster.
                await asyncio.sleep(min(POLL_INTERVAL + 2 * (time.monotonic() - began), 1))
    except TimeoutError:
        raise SandboxError(f"gave up after {timeout:g} s waiting for {what}") from None


class Process:
    def __init__(self, name: str, command: Sequence[str | Path], folder: Path) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self._command = command
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    def start(self) -> None:
        # The user's own settings, and their proxy, are not meant for the sandbox.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("EXTENDER_", "ETCD_")) and not name.lower().endswith("_proxy")
        }
        die_with_us = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)
        with self.log.open("ab") as log:
            try:
                self._child = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order.
                    preexec_fn=die_with_us,
                )
            except OSError as error:
                raise SandboxError(f"cannot run {self._command[0]}: {error.strerror}") from error

    def kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()

    def exit_status(self) -> int | None:
        return self._child.poll() if self._child else None

    def check(self) -> None:
        if (status := self.exit_status()) is not None:
            tail = " | ".join(self.log.read_text(errors="replace").splitlines()[-5:])
            raise SandboxError(f"{self.name} ended with status {status}: {tail}")

    async def wait_until(self, ready: Callable[[], Awaitable[bool]]) -> None:
        async def alive_and_ready() -> bool:
            self.check()
            return await ready()

        await until(alive_and_ready, f"{self.name} to be ready")
