"""A provider for a rule `latency`, whose limit is in milliseconds. Usage: provider.py HOST:PORT"""

import asyncio
import sys

import grpc
import ruleprovider_pb2 as messages
import ruleprovider_pb2_grpc as services

# A real provider would measure these.
MILLISECONDS = {frozenset({"n0", "n1"}): 2, frozenset({"n0", "n2"}): 30}


def latency(one: str, other: str) -> int:
    return 0 if one == other else MILLISECONDS.get(frozenset({one, other}), 100)


class Provider(services.RuleProviderServicer):
    async def EndpointCost(
        self, request: messages.EndpointCostRequest, context: grpc.aio.ServicerContext
    ) -> messages.EndpointCostResponse:
        limit = int(request.rule.limit.removesuffix("ms"))
        reply = messages.EndpointCostResponse()
        for node in request.eligibleNodes:
            worst = max((latency(node, peer) for peer in request.peerNodes), default=0)
            reply.nodeAndCost.add(node=node, cost=worst if worst <= limit else -1)
        return reply


async def main(address: str) -> None:
    server = grpc.aio.server()
    services.add_RuleProviderServicer_to_server(Provider(), server)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


asyncio.run(main(sys.argv[1]))
