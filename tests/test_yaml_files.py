"""Stored settings and annotations are YAML 1.2, and must go on meaning what they meant in 0.1.0."""

import datetime
import math

import pytest

from extender.errors import CommandError
from extender.pods.policies.annotations import parse_annotations
from extender.yaml_files import mapping_in

WORDS = "no", "on", "Off", "yes", "y", "N", "tRUE", "1:30", "1:30.5", "_1", "0X1F", ".5e3", "1.2.3"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((word, word) for word in WORDS),
        ("[true, FALSE, ~, Null]", [True, False, None, None]),
        ("[010, 08, -010, +7, 1_000]", [10, 8, -10, 7, 1000]),
        ("[0o10, 0x1F, -0b11]", [8, 31, -3]),
        ("[1e3, 1.5E-1, 1., -.5, -.inf]", [1000.0, 0.15, 1.0, -0.5, -math.inf]),
        ("['010', \"true\", !!str 1, !!int '010', !!bool n]", ["010", "true", "1", 10, False]),
        ("2024-02-29", datetime.date(2024, 2, 29)),
        ("[::1, :80, a:b, http://h:1/?q, c ? d]", ["::1", ":80", "a:b", "http://h:1/?q", "c ? d"]),
        ('{a: ::1, "b":2, c:3, d:}', {"a": "::1", "b": 2, "c:3": None, "d:": None}),
        ("[two\n  lines, # comment\n  next]", ["two lines", "next"]),
        ('{\n\t"a":\t[1,\t2]\n}', {"a": [1, 2]}),
        ("[&my.name 1, *my.name, &my.name 2, *my.name]", [1, 1, 2, 2]),
        ("[&b {a: 1, b: 1}, {b: 2, <<: *b}]", [{"a": 1, "b": 1}, {"a": 1, "b": 2}]),
        ("{<<: [{a: 1}, {a: 2, b: 2}]}", {"a": 1, "b": 2}),
        ("{<<: {a: 1}, a: 2, a: 3}", {"a": 3}),
        ("[&b {<<: {a: 1}, a: 2}, {<<: *b}]", [{"a": 2}, {"a": 2}]),
        ("one\u2028two", "one\u2028two"),
    ],
)
def test_a_setting_s_value(text, value):
    assert repr(mapping_in(f"v: {text}\n", "f")) == repr({"v": value})


def test_a_file_may_say_that_it_is_yaml_1_1():
    found = mapping_in("%YAML 1.1\n---\nv: [no, y, 010, 08, 1:30, 1e3]", "f")
    assert repr(found["v"]) == repr([False, True, 8, "08", 90, 1000.0])


@pytest.mark.parametrize("text", ["a: é\r\nb: 2\r\n", "---\ra: é\rb: 2\r...\r---\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(text, encoding):
    assert mapping_in(f"\ufeff{text}".encode(encoding), "f") == {"a": "é", "b": 2}


def test_64_levels_are_read():
    assert mapping_in("a: " + "[" * 63 + "]" * 63, "f").keys() == {"a"}


def doubling(form):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{at + 1}: &a{at + 1} {form.replace('X', f'*a{at}')}\n" for at in range(40)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", 'f is not valid YAML: line 3: found duplicate key "a"'),
        ("a:\n  1: x\n  0x1: y", 'f is not valid YAML: line 3: found duplicate key "1"'),
        ("<<: {a: 1}\n<<: {b: 1}", "f is not valid YAML: line 2: found duplicate"),
        ("a: 1\n\tb: 2", "f is not valid YAML: line 2: found character '\\t'"),
        ("a: 1\r\nb: c: d", "f is not valid YAML: line 2: mapping values are not allowed"),
        ("a: 1\nb: *c", "f is not valid YAML: line 2: found undefined alias 'c'"),
        ("a: !!python/name:os.getcwd", "f is not valid YAML: line 1: could not determine a"),
        ("a: 2024-13-45", "f is not valid YAML: month must be in 1..12"),
        (b"a: \xe9", "f is not valid YAML: "),
        ("a: 1\n---\nb: 2", "f must be one mapping"),
        ("a: " + "[" * 64 + "]" * 64, "f is nested too deeply: over 64 levels"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(text, message):
    with pytest.raises(CommandError) as refusal:
        mapping_in(text, "f")
    assert str(refusal.value).startswith(message)


def test_merges_that_double_with_every_line_are_read():
    assert mapping_in(doubling("{<<: [X, X]}"), "f")["a40"] == {"k": "v"}


def test_merges_cannot_copy_without_bound():
    keys = ", ".join(f"k{at}" for at in range(1100))
    with pytest.raises(CommandError, match="f expands to over 1,000,000 keys"):
        mapping_in(f"a: &a {{{keys}}}\nb: {{<<: [{'*a, ' * 1000}]}}", "f")


def test_aliases_are_not_expanded():
    found = mapping_in(doubling("[X, X]"), "f")
    shared = found["a40"][0] is found["a39"]  # Outside the assertion, which would print them.
    assert shared


def test_a_repeated_key_s_values_are_not_shown():
    with pytest.raises(CommandError) as refusal:
        mapping_in("token: secret-one\ntoken: secret-two", "f")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("form", ["[{name: r, limit: X}]", "- name: r\n  limit: X"])
@pytest.mark.parametrize(
    "typed", [*WORDS, "010", "1e3", "1.10", "null", "~", "=", "<<", "2024-13-45", "::1", "a?b"]
)
def test_a_rule_s_value_stays_as_it_was_typed(form, typed):
    (rule,) = parse_annotations("", form.replace("X", typed), "").rules
    assert rule.limit == typed


def test_a_rule_s_tags_are_ignored_and_its_aliases_followed():
    rules = parse_annotations("", "[&a !x {name: !!int 010}, *a]", "").rules
    assert [each.name for each in rules] == ["010", "010"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[{name: a, limit: zone, limit: node}]", 'duplicate key "limit"'),
        ("[{name: a, limit:}]", "has no field 'limit:'"),
        ("[{name: a, <<: {limit: zone}}]", "has no field '<<'"),
        ("[[[[[[a]]]]]]", "nested too deeply: over 5 levels"),
    ],
)
def test_a_wrong_rule_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        parse_annotations("", text, "")
