"""What we ask of providers and of the underlay controller, and how their replies are read."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import grpc
import numpy as np

from extender.engine.nodes import Values
from extender.pods.policies.channels import CallError, reply_of
from extender.pods.policies.records import PolicyRule
from extender.pods.policies.wire import (
    ruleprovider_pb2,
    ruleprovider_pb2_grpc,
    underlay_pb2,
    underlay_pb2_grpc,
)

Entry = TypeVar("Entry")
Answer_co = TypeVar("Answer_co", covariant=True)

HIGHEST_COST = 2**55
"""Higher costs count as this, so that a pod's 64 rules can be summed in 64 bits."""
MOST_ENTRIES = 20_000
LONGEST_REASON = 200


class Question(Hashable, Protocol[Answer_co]):
    """Equal questions share their answers."""

    @property
    def address(self) -> str: ...

    @property
    def namespace(self) -> str: ...

    @property
    def peers(self) -> tuple[str, ...]: ...

    @property
    def subject(self) -> Hashable:
        """What stops being asked when it keeps failing.

        It includes the namespace, so that one tenant's errors do not cut another off.
        """

    async def send(
        self, channel: grpc.aio.Channel, nodes: Sequence[str], timeout: float
    ) -> Answer_co: ...


@dataclass(frozen=True, slots=True)
class CostQuestion:
    address: str
    pod_key: str
    pod_uid: str
    rule: PolicyRule
    peers: tuple[str, ...]

    @property
    def namespace(self) -> str:
        return self.pod_key.partition("/")[0]

    @property
    def subject(self) -> Hashable:
        return self.address, self.rule, self.namespace

    async def send(self, channel: grpc.aio.Channel, nodes: Sequence[str], timeout: float) -> Values:
        """The nodes' costs in order, with -1 for any that the provider left out."""
        namespace, _, name = self.pod_key.partition("/")
        request = ruleprovider_pb2.EndpointCostRequest(
            source={"namespace": namespace, "apiVersion": "v1", "kind": "Pod", "name": name},
            rule={"name": self.rule.name, "request": self.rule.request, "limit": self.rule.limit},
            peerNodes=self.peers,
            eligibleNodes=nodes,
        )
        stub = ruleprovider_pb2_grpc.RuleProviderStub(channel)
        reply = await reply_of(stub.EndpointCost(request, timeout=timeout))
        costs = {each.node: each.cost for each in _few(reply.nodeAndCost)}
        return np.array([costs.get(node, -1) for node in nodes], np.int64).clip(-1, HIGHEST_COST)


@dataclass(frozen=True, slots=True)
class Path:
    id: str
    node: str
    cost: int
    expires: float
    """Unix time."""


@dataclass(frozen=True, slots=True)
class PathQuestion:
    address: str
    namespace: str
    pod_uid: str
    origin: str
    rules: tuple[PolicyRule, ...]
    peers: tuple[str, ...]

    @property
    def subject(self) -> Hashable:
        return self.address, self.namespace

    async def send(
        self, channel: grpc.aio.Channel, nodes: Sequence[str], timeout: float
    ) -> list[Path]:
        request = underlay_pb2.DiscoverRequest(
            rules=[underlay_pb2.PolicyRule() for _ in self.rules],
            peerNodes=self.peers or nodes,  # As Turnbuckle's controllers expect.
            eligibleNodes=nodes,
        )
        stub = underlay_pb2_grpc.UnderlayControllerStub(channel)
        reply = await reply_of(stub.Discover(request, timeout=timeout))
        asked = set(nodes)
        return [
            Path(offer.id, offer.node.name, min(offer.cost, HIGHEST_COST), _expiry(offer))
            for offer in _few(reply.offers)
            if offer.id and offer.cost >= 0 and offer.node.name in asked
        ]


@dataclass(frozen=True, slots=True)
class ComplianceQuestion:
    """Whether a rule holds between running pods. Both pods of a pair ask the same question."""

    namespace: str
    rule: PolicyRule
    targets: frozenset[tuple[str, str, str]]
    """For each target: its name, and its object's kind and name."""

    async def send(self, channel: grpc.aio.Channel, timeout: float) -> tuple[str, str]:
        """The name of the level, such as Violation, and the provider's reason."""
        targets = {
            target: ruleprovider_pb2.Target(
                namespace=self.namespace, apiVersion="v1", kind=kind, name=name
            )
            for target, kind, name in self.targets
        }
        request = ruleprovider_pb2.EvaluateRequest(
            targets=targets,
            rule={"name": self.rule.name, "request": self.rule.request, "limit": self.rule.limit},
        )
        stub = ruleprovider_pb2_grpc.RuleProviderStub(channel)
        reply = await reply_of(stub.Evaluate(request, timeout=timeout))
        levels = {number: name for name, number in reply.ComplianceState.items()}
        level = levels.get(reply.compliance, f"level {reply.compliance}")
        return level, " ".join(reply.reason[:LONGEST_REASON].split())


def _few(entries: Sequence[Entry]) -> Sequence[Entry]:
    """A tenant can run its own server, and reading its reply holds up the verbs."""
    if len(entries) > MOST_ENTRIES:
        raise CallError(f"its reply has over {MOST_ENTRIES:,} entries")
    return entries


def _expiry(offer: underlay_pb2.Offer) -> float:
    return (
        offer.expires.seconds + offer.expires.nanos / 1e9 if offer.HasField("expires") else math.inf
    )
