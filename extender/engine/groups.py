"""A table of tables that leaves nothing behind."""

from typing import TypeVar

Group = TypeVar("Group")
Key = TypeVar("Key")
Value = TypeVar("Value")


class Groups(dict[Group, dict[Key, Value]]):
    """Values by group and key. A group goes with its last member, and then reads as empty."""

    def __missing__(self, group: Group) -> dict[Key, Value]:
        return {}

    def put(self, group: Group, key: Key, value: Value) -> None:
        self.setdefault(group, {})[key] = value

    def drop(self, group: Group, key: Key) -> Value | None:
        members = self[group]
        value = members.pop(key, None)
        if not members:
            self.pop(group, None)
        return value
