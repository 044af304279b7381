"""Reads files as kubectl does: YAML 1.1 with Go's types, or a stream of JSON objects."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.composer import Composer

from extender.errors import CommandError

MAX_DEPTH = 100
MOST_REPEATED = 1_000_000
"""Values that a file's aliases may add."""

_TAG = "tag:yaml.org,2002:"
_TRUE = ("y", "yes", "true", "on")
_PLAIN = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]{0,30})",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


@dataclass(frozen=True, slots=True)
class Document:
    value: Any
    place: str
    """Its file and line, for people."""


class _Loader(Composer, yaml.CSafeLoader):
    """A date, a bare `=` and `1:30` are strings. So is every key, and the last repeat wins."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, content: bytes) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """An anchor may be set again, as a template's loop does."""
        if isinstance(event := self.peek_event(), yaml.ScalarEvent | yaml.CollectionStartEvent):
            self.anchors.pop(event.anchor, None)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        return {
            k if isinstance(k, str) else json.dumps(k, default=str): v for k, v in mapping.items()
        }


def _ignoring_the_tag(loader: _Loader, _suffix: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value


for _name, _pattern in _PLAIN.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor(_TAG + "bool", lambda _, node: node.value.lower() in _TRUE)
for _name in ("timestamp", "binary", "merge"):
    _Loader.add_constructor(_TAG + _name, lambda _, node: str(node.value))
_Loader.add_multi_constructor("!", _ignoring_the_tag)


def documents_in(content: bytes, what: str) -> list[Document]:
    """Leaves out the empty ones. Raises CommandError."""
    try:
        found = _json_stream(content) or _yaml_stream(content)
    except _OverLimit as error:
        raise CommandError(f"{what}: {error}") from error
    except Exception as error:  # An explicit tag on the wrong text fails in many ways.
        cause = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise CommandError(f"{what} is not valid YAML: {cause}") from error
    return [Document(value, f"{what}, line {line}") for line, value in found if value is not None]


def _json_stream(content: bytes) -> list[tuple[int, Any]]:
    """Nothing unless all of it is JSON objects, which need no `---` between them."""
    found, decoder, blanks = [], json.JSONDecoder(), re.compile(r"\s*")
    try:
        text, end, line = content.decode(json.detect_encoding(content)), 0, 1
        while (start := blanks.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            if text[start] != "{":
                return []
            line += text.count("\n", end, start)
            value, end = decoder.raw_decode(text, start)
            found.append((line, value))
            line += text.count("\n", start, end)
    except (ValueError, RecursionError):
        return []
    return found


def _yaml_stream(content: bytes) -> list[tuple[int, Any]]:
    _check_size(content)
    loader, found = _Loader(content), []
    while loader.check_node():
        if node := loader.get_node():
            found.append((node.start_mark.line + 1, loader.construct_document(node)))
    return found


class _OverLimit(Exception):
    def __init__(self, event: yaml.Event, cause: str) -> None:
        super().__init__(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {cause}")


def _check_size(content: bytes) -> None:
    """From the events alone: so that nothing too large or too deep is ever built."""
    anchored: dict[str | None, tuple[int, int] | None] = {}  # Values and depth; None while open.
    opened: list[tuple[str | None, int, int]] = []
    values = repeated = deepest = 0
    for event in yaml.parse(content, Loader=yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if not (size := anchored.get(event.anchor, (1, 0))):
                raise _OverLimit(event, f"the alias *{event.anchor} refers to itself")
            values, repeated = values + size[0], repeated + size[0]
            deepest = max(deepest, len(opened) + size[1])
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, deepest))
            values, deepest, anchored[event.anchor] = values + 1, len(opened), None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, outer = opened.pop()
            anchored[anchor] = values - before, deepest - len(opened)
            deepest = max(deepest, outer)
        elif isinstance(event, yaml.ScalarEvent):
            values, anchored[event.anchor] = values + 1, (1 + len(event.value) // 100, 0)
        if deepest > MAX_DEPTH:
            raise _OverLimit(event, f"it is nested too deeply: over {MAX_DEPTH} levels")
        if repeated > MOST_REPEATED:
            raise _OverLimit(event, f"its aliases expand to over {MOST_REPEATED:,} values")
