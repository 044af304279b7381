"""gRPC connections, opened on first use and closed when idle."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import grpc

from extender.engine.signals import Clock

Reply = TypeVar("Reply")

IDLE_LIMIT = 600.0
_OPTIONS = (
    # gRPC's default waits up to two minutes before it notices that a server is back.
    ("grpc.initial_reconnect_backoff_ms", 500),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    # A proxy in our environment is there for the API server.
    ("grpc.enable_http_proxy", 0),
)


def describe(error: grpc.aio.AioRpcError) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer within callTimeout"
    return f"{error.code().name}: {' '.join((error.details() or '').split())[:160]}"


class CallError(Exception):
    """The call failed, or its reply is not what the contract promises."""


async def reply_of(call: Awaitable[Reply | None]) -> Reply:
    """Raises CallError."""
    try:
        reply = await call
    except grpc.aio.AioRpcError as error:
        raise CallError(describe(error)) from error
    if reply is None:  # How grpc.aio reports it.
        raise CallError("its reply cannot be decoded")
    return reply


class Channels:
    def __init__(self, clock: Clock, call_timeout: float) -> None:
        self._clock = clock
        self._idle_limit = IDLE_LIMIT + call_timeout
        self._open: dict[str, tuple[grpc.aio.Channel, float]] = {}

    def to(self, address: str) -> grpc.aio.Channel:
        known = self._open.get(address)
        channel = known[0] if known else grpc.aio.insecure_channel(f"dns:///{address}", _OPTIONS)
        self._open[address] = channel, self._clock()
        return channel

    async def run(self) -> None:
        while True:
            await asyncio.sleep(IDLE_LIMIT)
            await self.close(unused_since=self._clock() - self._idle_limit)

    async def close(self, unused_since: float = float("inf")) -> None:
        idle = [address for address, (_, used) in self._open.items() if used < unused_since]
        for channel, _ in [self._open.pop(address) for address in idle]:
            await channel.close()
