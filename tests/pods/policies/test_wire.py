"""Our messages, against bytes written by hand from the contracts' field numbers."""

import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from extender.pods.policies.channels import CallError
from extender.pods.policies.questions import CostQuestion, PathQuestion
from extender.pods.policies.questions import Path as UnderlayPath
from extender.pods.policies.records import PolicyRule
from extender.pods.policies.wire import ruleprovider_pb2, underlay_pb2, underlay_pb2_grpc
from tests.support.providers import serving

RULE = PolicyRule("latency", "5ms", "9ms")
MINUS_ONE = b"\xff" * 9 + b"\x01"


def field(number, *parts):
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


def integer(number, encoded):
    return bytes([number << 3]) + encoded


class Bytes(grpc.GenericRpcHandler):
    reply = b""

    def service(self, details):
        async def handle(request, _context):
            self.received = details.method, request
            return self.reply

        return grpc.unary_unary_rpc_method_handler(handle)


@pytest.fixture
async def wire():
    async with serving(Bytes()) as wire, grpc.aio.insecure_channel(wire.address) as wire.channel:
        yield wire


async def test_endpoint_cost(wire):
    question = CostQuestion(wire.address, "ns/web", "uid", RULE, ("p1",))
    wire.reply = field(1, field(1, b"n1"), integer(2, b"\xac\x02")) + field(
        1, field(1, b"n2"), integer(2, MINUS_ONE)
    )
    assert (await question.send(wire.channel, ["n1", "n2"], 60)).tolist() == [300, -1]
    assert wire.received == (
        "/ruleprovider.RuleProvider/EndpointCost",
        field(1, field(2, b"ns"), field(3, b"v1"), field(4, b"Pod"), field(5, b"web"))
        + field(2, field(1, b"latency"), field(2, b"5ms"), field(3, b"9ms"))
        + field(3, b"p1")
        + field(4, b"n1")
        + field(4, b"n2"),
    )
    wire.reply = b"\xff"
    with pytest.raises(CallError):
        await question.send(wire.channel, ["n1"], 60)


async def test_discover(wire):
    question = PathQuestion(wire.address, "default", "uid", "offer o", (RULE, RULE), ("p1",))
    node, expires = field(2, field(2, b"n1")), field(4, integer(1, b"\x64"))
    wire.reply = field(1, field(1, b"id"), node, integer(3, b"\x07"), expires)
    assert await question.send(wire.channel, ["n1"], 60) == [UnderlayPath("id", "n1", 7, 100)]
    assert wire.received == (
        "/underlay.UnderlayController/Discover",
        field(1) + field(1) + field(2, b"p1") + field(3, b"n1"),
    )


@pytest.mark.parametrize("method", ["Allocate", "Release"])
async def test_allocate_and_release(wire, method):
    stub = underlay_pb2_grpc.UnderlayControllerStub(wire.channel)
    await getattr(stub, method)(getattr(underlay_pb2, f"{method}Request")(id="path"))
    assert wire.received == (f"/underlay.UnderlayController/{method}", field(1, b"path"))


@pytest.mark.parametrize("stubs", [ruleprovider_pb2, underlay_pb2])
def test_the_stubs_were_generated_from_today_s_proto(stubs, tmp_path):
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path}/set"]
    subprocess.run([*command, stubs.DESCRIPTOR.name], cwd=Path(__file__).parents[3], check=True)
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file

    def without_json_names(file):
        return [line for line in str(file).splitlines() if "json_name" not in line]

    generated = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
    assert without_json_names(generated) == without_json_names(fresh)
