"""Decodes a request's JSON within a fixed amount of memory, however large the body is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from extender.kube.fields import Fields, Undecodable
from extender.kube.outline import CHUNK, Malformed, Piece, Text, TooLarge, outline, salvage

MOST_MEMORY = 200 * 2**20
"""For what is decoded at any one time. Whole nodes and victims are decoded one by one."""
# The most that Python and orjson need for each of these, and for any byte.
_COSTS = ((b"{", 200), (b"[", 90), (b",", 90))
_BYTE_COST = 6
_SMALL = 2**17
"""A piece of so many bytes cannot matter, so it is not measured unless it is kept."""
_ENTRY_COST = 500


@dataclass(frozen=True, slots=True)
class WholeNode:
    name: str
    json: memoryview
    """As it came, to be sent back."""


class Decoder:
    """Raises Malformed, TooLarge and FieldError."""

    def __init__(self) -> None:
        self._left = MOST_MEMORY

    def request(self, body: Text, *, deepest: int) -> Any:
        """Whole nodes become WholeNodes, and whole victims keep only their UIDs."""
        root = outline(body, deepest)
        if not _is_object(root):
            return self._kept(root)
        data = root.opened()
        for key, value in data.items():
            if key.lower() == "nodes" and _is_object(value):
                data[key] = self._each_in(value, "items", "Nodes", self._node)
            elif key.lower() == "nodenametovictims" and _is_object(value):
                data[key] = {
                    self._counted(node): self._each_in(each, "pods", f"{key}.{node}", self._victim)
                    for node, each in value.opened().items()
                }
            else:
                data[key] = self._kept(value)
        return data

    def _each_in(
        self, holder: Any, field: str, path: str, reduce: Callable[[Any, str], Any]
    ) -> Any:
        if not _is_object(holder):
            return self._kept(holder)
        members = holder.opened()
        for key, value in members.items():
            if self._counted(key).lower() == field and isinstance(value, Piece) and value.is_list:
                items = enumerate(value.opened())
                members[key] = [reduce(each, f"{path}.{field}[{at}]") for at, each in items]
            else:
                members[key] = self._kept(value)
        return members

    def _node(self, node: Any, path: str) -> WholeNode:
        name = self._metadata(node, path).required_text("name")
        return WholeNode(self._counted(name), node.text)

    def _victim(self, pod: Any, path: str) -> Any:
        return {"metadata": {"uid": self._counted(self._metadata(pod, path).text("uid"))}}

    def _metadata(self, whole: Any, path: str) -> Fields:
        if isinstance(whole, Piece):
            if len(whole.text) > _SMALL:
                self._afford(_cost(whole.text))
            whole = salvage(whole.text)
        return Fields(whole, path).child("metadata")

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, Piece):
            return self._counted(value) if isinstance(value, str) else value
        self._left -= self._afford(_cost(value.text))
        if isinstance(decoded := salvage(value.text), Undecodable):
            raise Malformed(decoded.cause)
        return decoded

    def _counted(self, text: str) -> str:
        self._left -= self._afford(_ENTRY_COST + _BYTE_COST * len(text))
        return text

    def _afford(self, cost: int) -> int:
        if cost > self._left:
            raise TooLarge(f"decoded, it would take over {MOST_MEMORY // 2**20} MiB")
        return cost


def _is_object(value: Any) -> bool:
    return isinstance(value, Piece) and not value.is_list


def _cost(text: memoryview) -> int:
    cost = _BYTE_COST * len(text)
    for start in range(0, len(text) if cost < MOST_MEMORY else 0, CHUNK):
        chunk = bytes(text[start : start + CHUNK])
        cost += sum(chunk.count(letter) * each for letter, each in _COSTS)
    return cost
