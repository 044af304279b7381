"""A loopback relay between two of a test's own processes, which can stall what passes."""

import asyncio
import contextlib


class Relay:
    def __init__(self, target_port):
        self.port = None
        self.replies = asyncio.Event()
        """While clear, what the target sends is kept back."""
        self.replies.set()
        self.kept_back = asyncio.Event()
        self._target_port = target_port
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.replies.set()
        for writer in self._connections:
            writer.close()

    async def _connect(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            target = await asyncio.open_connection("127.0.0.1", self._target_port)
            self._connections |= {writer, target[1]}
            await asyncio.gather(self._copy(reader, target[1]), self._copy(target[0], writer, True))

    async def _copy(self, reader, writer, is_reply=False):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                if is_reply and not self.replies.is_set():
                    self.kept_back.set()
                    await self.replies.wait()
                writer.write(data)
