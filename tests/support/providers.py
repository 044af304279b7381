"""A real gRPC server on loopback, standing in for a provider and an underlay controller."""

import asyncio
import contextlib
import os

# Or gRPC restarts its threads in each child that the sandbox forks, and can abort it there.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import grpc
from google.protobuf.empty_pb2 import Empty

from extender.pods.policies.wire import (
    ruleprovider_pb2,
    ruleprovider_pb2_grpc,
    underlay_pb2,
    underlay_pb2_grpc,
)


class StandInServer(
    ruleprovider_pb2_grpc.RuleProviderServicer, underlay_pb2_grpc.UnderlayControllerServicer
):
    def __init__(self):
        self.address = None
        self.costs = {}
        """By rule name, then by node."""
        self.compliance = lambda request: "Compliant"
        """Gives the name of Evaluate's level."""
        self.paths = []
        self.on_discover = lambda: None
        self.allocated = set()
        self.calls = []
        self.failing = {}
        """A status code by method."""
        self.delay = 0
        self.answering = asyncio.Event()
        self.answering.set()

    def requests(self, method):
        return [request for name, request in self.calls if name == method]

    def offer_path(self, path_id, node, cost=1, expires=None):
        path = underlay_pb2.Offer(id=path_id, node={"name": node}, cost=cost)
        if expires is not None:
            path.expires.seconds = int(expires)
        self.paths.append(path)

    async def _receive(self, method, request, context):
        self.calls.append((method, request))
        await asyncio.sleep(self.delay)
        await self.answering.wait()
        if code := self.failing.get(method):
            await context.abort(code, "out of order")

    async def EndpointCost(self, request, context):
        await self._receive("EndpointCost", request, context)
        costs = self.costs.get(request.rule.name, {})
        priced = [{"node": node, "cost": cost} for node, cost in costs.items()]
        return ruleprovider_pb2.EndpointCostResponse(nodeAndCost=priced)

    async def Evaluate(self, request, context):
        await self._receive("Evaluate", request, context)
        reason = f"measurement {len(self.calls)}"
        return ruleprovider_pb2.EvaluateResponse(compliance=self.compliance(request), reason=reason)

    async def Mitigate(self, request, context):
        await self._receive("Mitigate", request, context)
        path_id = f"repair{len(self.requests('Mitigate'))}"
        self.allocated.add(path_id)
        return underlay_pb2.MitigateResponse(id=path_id)

    async def Discover(self, request, context):
        await self._receive("Discover", request, context)
        self.on_discover()
        return underlay_pb2.DiscoverResponse(offers=self.paths)

    async def Allocate(self, request, context):
        await self._receive("Allocate", request, context)
        self.allocated.add(request.id)
        return underlay_pb2.AllocateResponse()

    async def Release(self, request, context):
        await self._receive("Release", request, context)
        self.allocated.discard(request.id)
        return Empty()


@contextlib.asynccontextmanager
async def serving(stand_in, port=0):
    server = grpc.aio.server()
    if isinstance(stand_in, StandInServer):
        ruleprovider_pb2_grpc.add_RuleProviderServicer_to_server(stand_in, server)
        underlay_pb2_grpc.add_UnderlayControllerServicer_to_server(stand_in, server)
    else:
        server.add_generic_rpc_handlers([stand_in])
    stand_in.address = f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    await server.start()
    try:
        yield stand_in
    finally:
        await server.stop(0)
