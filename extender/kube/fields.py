"""Typed access to decoded JSON, with errors that name the field."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class FieldError(ValueError):
    """A field that we read is missing or has the wrong type."""


@dataclass(frozen=True, slots=True)
class Undecodable:
    """Stands for a value that is not usable JSON. It is an error only to those who read it."""

    cause: str


def _mistyped(path: str, expected: type, value: object) -> FieldError:
    if isinstance(value, Undecodable):
        return FieldError(f"{path} is not valid JSON, or is nested too deeply: {value.cause}")
    found = _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")
    return FieldError(f"{path} must be {_TYPE_NAMES[expected]}, not {found}")


class Fields:
    """One JSON object. An absent or null field reads as its type's zero, as it does in Go."""

    __slots__ = ("_prefix", "data")

    def __init__(self, data: Any, path: str = "") -> None:
        if type(data) is not dict:
            raise _mistyped(path or "the object", dict, data)
        self.data: Json = data
        self._prefix = f"{path}." if path else ""

    def __bool__(self) -> bool:
        return bool(self.data)

    def _zero(self, key: str, expected: type[T]) -> T:
        """For a field that is not of the expected type."""
        if (value := self.data.get(key)) is not None:
            raise _mistyped(self._prefix + key, expected, value)
        return expected()

    def _value(self, key: str, expected: type[T]) -> T:
        value = self.data.get(key)
        return value if type(value) is expected else self._zero(key, expected)

    def text(self, key: str) -> str:
        # Start-up makes millions of calls to this and to `child`, so both spell out `_value`.
        value = self.data.get(key, "")
        return value if type(value) is str else self._zero(key, str)

    def required_text(self, key: str) -> str:
        if value := self.text(key):
            return value
        raise FieldError(f"{self._prefix}{key} is missing")

    def integer(self, key: str) -> int:
        return self._value(key, int)

    def moment(self, key: str) -> float:
        """A timestamp in Unix time, or 0."""
        text = self.text(key)
        return datetime.fromisoformat(text).timestamp() if text else 0

    def flag(self, key: str) -> bool:
        return self._value(key, bool)

    def has(self, key: str) -> bool:
        return self.data.get(key) is not None

    def child(self, key: str) -> Fields:
        value = self.data.get(key)
        return Fields({} if value is None else value, self._prefix + key)

    def children(self, key: str) -> list[Fields]:
        if key not in self.data:
            return []
        items = enumerate(self._value(key, list))
        return [Fields(item, f"{self._prefix}{key}[{at}]") for at, item in items]

    def texts(self, key: str) -> tuple[str, ...]:
        if key not in self.data:
            return ()
        items = self._value(key, list)
        for at, item in enumerate(items):
            if type(item) is not str:
                raise _mistyped(f"{self._prefix}{key}[{at}]", str, item)
        return tuple(items)

    def size(self, key: str) -> int:
        """How many members the object has."""
        return len(self._value(key, dict)) if key in self.data else 0

    def limit(self, key: str, most: int) -> None:
        """Raises FieldError if the list or object has more members than that."""
        value = self.data.get(key)
        if isinstance(value, list | dict) and len(value) > most:
            raise FieldError(f"{self._prefix}{key} has over {most:,} entries")

    def text_map(self, key: str) -> dict[str, str]:
        if key not in self.data:
            return {}
        mapping = self.child(key)
        return {name: mapping.text(name) for name in mapping.data}
