"""A loopback relay between two of a test's own processes, which can stall what passes."""

import asyncio
import base64
import contextlib
import ipaddress


class Relay:
    def __init__(self, target_port, tls=None):
        self.port = None
        self.replies = asyncio.Event()
        """While clear, what the target sends is kept back."""
        self.replies.set()
        self.kept_back = asyncio.Event()
        self._target_port, self._tls = target_port, tls
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.replies.set()
        for writer in self._connections:
            writer.close()

    async def _connect(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await self._greet(reader, writer)
            target = await asyncio.open_connection("127.0.0.1", self._target_port)
            self._connections |= {writer, target[1]}
            await asyncio.gather(self._copy(reader, target[1]), self._copy(target[0], writer, True))

    async def _greet(self, reader, writer):
        """A proxy's handshake. Whatever it is asked for, it leads to the one target."""

    async def _copy(self, reader, writer, is_reply=False):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                if is_reply and not self.replies.is_set():
                    self.kept_back.set()
                    await self.replies.wait()
                writer.write(data)


class _Proxy(Relay):
    def __init__(self, target_port, tls=None):
        super().__init__(target_port, tls)
        self.asked = []
        """For each connection, its `user:password` and the `host:port` that it wanted."""


class HttpProxy(_Proxy):
    status = "200 OK"

    async def _greet(self, reader, writer):
        request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
        basic = dict(line.split(": ", 1) for line in lines).get("Proxy-Authorization", "")
        login = base64.b64decode(basic.removeprefix("Basic ")).decode()
        self.asked.append((login, request.split()[1]))
        writer.write(f"HTTP/1.1 {self.status}\r\n\r\n".encode())


class SocksProxy(_Proxy):
    """RFC 1928, with the passwords of RFC 1929."""

    async def _greet(self, reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        assert await reader.readexactly(1) == b"\5"
        login = b""
        if 2 in await counted():
            writer.write(b"\5\2")
            await reader.readexactly(1)
            login = await counted() + b":" + await counted()
            writer.write(b"\1\0")
        else:
            writer.write(b"\5\0")
        if (await reader.readexactly(4))[3] == 3:
            host = (await counted()).decode()
        else:
            host = ipaddress.ip_address(await reader.readexactly(4))
        port = int.from_bytes(await reader.readexactly(2))
        self.asked.append((login.decode(), f"{host}:{port}"))
        writer.write(b"\5\0\0\1" + bytes(6))
