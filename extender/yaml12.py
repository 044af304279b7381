"""PyYAML's loaders, adjusted to YAML 1.2, in which settings and annotations are written.

PyYAML knows only 1.1. There `no` is false, `010` is 8, `1:30` is 90 and `1e3` is a string, and
`[::1]`, `{url: a?b}` and JSON indented with tabs are errors.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.constructor import ConstructorError

MAX_KEYS = 1_000_000
"""With those that `<<` copies."""

_TAG = "tag:yaml.org,2002:"
_UNICODE_BREAKS = "\x85\u2028\u2029"
_BLANKS = "\0 \t\r\n" + _UNICODE_BREAKS
_ANCHOR_NAME = re.compile(rf"[^{_BLANKS}\ufeff,\[\]{{}}]+")
_WORD_IN_BRACKETS = re.compile(rf"(?:[^{_BLANKS},\[\]{{}}:]|:(?![{_BLANKS}]))+")
_TYPES = {
    "bool": re.compile(r"true|True|TRUE|false|False|FALSE"),
    "int": re.compile(r"(?!_)[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|[0-9_]+)"),
    "float": re.compile(
        r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?|\.[0-9_]+([eE][-+][0-9]+)?"
        r"|\.(inf|Inf|INF))|\.(nan|NaN|NAN)"
    ),
}
_TYPES_OF_1_1 = {  # Those that PyYAML leaves out.
    "bool": re.compile(r"[yYnN]"),
    "float": re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+"),
}


class LimitError(yaml.YAMLError):
    """The text is valid, but too much to load. The message follows the name of the file."""


class Loader(yaml.SafeLoader):
    """Refuses a repeated key. In a document that says `%YAML 1.1`, values have 1.1's types."""

    bool_values = yaml.SafeLoader.bool_values | {"y": True, "n": False}

    def __init__(self, stream: bytes | str, max_depth: int) -> None:
        super().__init__(stream)
        self._max_depth = max_depth
        self._merging: set[yaml.Node] = set()
        self._brackets: list[type[yaml.Token]] = []
        self._depth = self._keys = self._tokens_up_to_colon = 0

    def documents(self) -> Iterator[Any]:
        while self.check_data():
            yield self.get_data()

    def forward(self, length: int = 1) -> None:
        """Unicode's own line separators begin no new line."""
        if self.prefix(length).isascii():
            super().forward(length)
            return
        for character in self.prefix(length):
            line, column = self.line, self.column
            super().forward()
            if character in _UNICODE_BREAKS:
                self.line, self.column = line, column + 1

    def fetch_flow_collection_start(self, token: type[yaml.Token]) -> None:
        self._brackets[self.flow_level :] = [token]
        super().fetch_flow_collection_start(token)

    def scan_to_next_token(self) -> None:
        """Between brackets a tab is a blank."""
        super().scan_to_next_token()
        while self.flow_level > 0 and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def check_value(self) -> bool:
        """Between brackets a value may begin with a colon, as `::1` does."""
        if self.flow_level > 0 and self.peek(1) not in _BLANKS:
            in_list = self._brackets[self.flow_level - 1] is yaml.FlowSequenceStartToken
            after_colon = self._tokens_up_to_colon == self.tokens_taken + len(self.tokens)
            return not (in_list or after_colon)
        return bool(super().check_value())

    def fetch_value(self) -> None:
        super().fetch_value()
        self._tokens_up_to_colon = self.tokens_taken + len(self.tokens)

    def check_plain(self) -> bool:
        return bool(super().check_plain() or (self.flow_level > 0 and self.peek() == ":"))

    def scan_plain(self) -> Any:
        """Between brackets a `?`, or a `:` with no blank after it, does not end a word."""
        if self.flow_level <= 0:
            return super().scan_plain()
        start = end = self.get_mark()
        parts: list[str] = []
        blanks: list[str] | None = []
        while word := _WORD_IN_BRACKETS.match(self.buffer, self.pointer):
            parts += [*(blanks or ()), word[0]]
            self.forward(len(word[0]))
            self.allow_simple_key, end = False, self.get_mark()
            if not (blanks := self.scan_plain_spaces(0, start)) or self.peek() == "#":
                break
        return yaml.ScalarToken("".join(parts), True, start, end)

    def scan_anchor(self, token: Any) -> Any:
        """An anchor's name may have more than ASCII letters and digits."""
        if not (name := _ANCHOR_NAME.match(self.buffer, self.pointer + 1)):
            return super().scan_anchor(token)
        start = self.get_mark()
        self.forward(1 + len(name[0]))
        return token(name[0], start, self.get_mark())

    def process_directives(self) -> Any:
        mark = self.get_mark()
        version, tags = super().process_directives()
        if version not in (None, (1, 1), (1, 2)):
            problem = "found incompatible YAML document (version 1.1 or 1.2 is required)"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return version, tags

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Limits the depth, and lets an anchor be set again. An alias is shared, not copied."""
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            if self._depth >= self._max_depth:
                raise LimitError(f"is nested too deeply: over {self._max_depth} levels")
            self.anchors.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: type[yaml.Node], value: str, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        types = _TYPES_OF_1_1 if self.yaml_version == (1, 1) else _TYPES
        if name := next((name for name in types if types[name].fullmatch(value)), None):
            return _TAG + name
        only_in_1_1 = types is _TYPES and tag.removeprefix(_TAG) in _TYPES
        return _TAG + "str" if only_in_1_1 else tag

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        if self.yaml_version != (1, 1) and text.lstrip("+-").isdecimal():
            return int(text)
        return self.construct_yaml_int(node)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Applies `<<`. In a mapping that has one, keys may repeat, and the last wins."""
        merges = [pair for pair in node.value if pair[0].tag == _TAG + "merge"]
        super().flatten_mapping(node)
        self._keys += len(node.value)
        if self._keys > MAX_KEYS:
            raise LimitError(f"expands to over {MAX_KEYS:,} keys")
        if merges:
            self._merging.add(node)
        if len(merges) > 1:
            raise _duplicate("<<", merges[1][0])

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value) and node not in self._merging:
            seen = set()
            for key_node, _ in node.value:
                if (key := self.construct_object(key_node)) in seen:
                    raise _duplicate(key, key_node)
                seen.add(key)
        return mapping


Loader.add_constructor(_TAG + "int", Loader.construct_integer)


class TextLoader(Loader):
    """Keeps every value as it was typed, whatever its tag: `1.10` does not become 1.1."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        node = super().compose_node(parent, index)
        node.tag = _TAG + {"scalar": "str", "sequence": "seq", "mapping": "map"}[node.id]
        return node


def _duplicate(key: object, node: yaml.Node) -> ConstructorError:
    """Does not show the key's values, which may be secrets."""
    problem = f'found duplicate key "{str(key)[:100]}"'
    return ConstructorError(problem=problem, problem_mark=node.start_mark)
