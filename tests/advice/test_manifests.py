"""Files as people have them."""

import pytest

from extender.advice.manifests.documents import documents_at
from extender.advice.manifests.objects import contents_of
from extender.errors import CommandError
from extender.kube.kubectl_yaml import documents_in

POD = "kind: Pod\nmetadata: {name: p}\n"
BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * 9)}]\n" for at in range(12)
)


def values(text):
    return [each.value for each in documents_in(text.encode(), "f")]


def contents(text):
    return contents_of(documents_in(text.encode(), "f"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{a: 1, a: 2}", {"a": 2}),
        ("=", "="),
        ("2024-13-45", "2024-13-45"),
        ("2024-01-01T00:00:00Z", "2024-01-01T00:00:00Z"),
        ("1:30", "1:30"),
        ("[yes, n, Off, '1', 010, 0x10, 1e3, ~]", [True, False, False, "1", 8, 16, 1000.0, None]),
        ("{80: http, true: x}", {"80": "http", "true": "x"}),
        ("[&b {a: 1, b: 1}, {<<: *b, b: 2}]", [{"a": 1, "b": 1}, {"a": 1, "b": 2}]),
        ("[&a 1, &a 2, *a]", [1, 2, 2]),
        ("!vault {a: !secret b}", {"a": "b"}),
    ],
)
def test_a_value_is_read_as_kubectl_reads_it(text, value):
    assert values(f"v: {text}") == [{"v": value}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"a": "é"}\r\n{\t"a": 2}', "---\r\na: é\r\n---\r\n---\r\na: 2"])
def test_streams_are_read_however_they_were_saved(text, encoding):
    found = documents_in(text.encode(encoding), "f")
    assert [each.value for each in found] == [{"a": "é"}, {"a": 2}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb: &self {items: [*self]}", "f: line 2: the alias *self refers to itself"),
        (BOMB, "its aliases expand to over 1,000,000 values"),
        ("%YAML 1.3\n---\na: 1", "line 1: found incompatible YAML document"),
        ("[" * 500, "nested too deeply"),
        ('{"a":' * 100_000, "nest"),
        (
            "a: &a " + "[" * 60 + "]" * 60 + "\nb: " + "[" * 60 + "*a" + "]" * 60,
            "nested too deeply",
        ),
        ("a: *nothing", "line 1: found undefined alias"),
        ("a: 1\n\tb: 2", "f is not valid YAML: line 2"),
        ("kind: \uff30\uff4f\uff44", "f, line 1: there is no kind"),
        ("a: !!int x", "f is not valid YAML"),
        ("metadata: {name: p}", "f, line 1: a document.kind is missing"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_in_one_line(text, words):
    with pytest.raises(CommandError) as raised:
        contents(text)
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


def test_what_helm_prints_around_a_release_is_skipped_with_a_note():
    found = contents(f"Pulled: example.com/c:1\nDigest: sha256:0\n---\n# Source: x\n---\n{POD}")
    assert [each.place for each in found.workloads] == ["f, line 6"]
    assert found.notes == ["Skipped f, line 1: it is no Kubernetes object."]


def test_an_operator_s_resource_is_named_as_not_judged():
    others = "{apiVersion: db.example/v1, kind: Cluster}\n---\n{apiVersion: v1, kind: Service}"
    lookalike = "{apiVersion: apps.kruise.io/v1beta1, kind: StatefulSet}"
    found = contents(f"{POD}---\n{others}\n---\n{lookalike}")
    assert len(found.workloads) == 1
    (note,) = found.unjudged
    assert note.endswith("for 1 Cluster (db.example), 1 StatefulSet (apps.kruise.io)")


def test_lists_are_opened_at_any_depth():
    typed = "{apiVersion: apps/v1, kind: DeploymentList, items: [{metadata: {name: d}}]}"
    found = contents(
        f"{{kind: List, items: [{{kind: Pod}}, {typed}, {{kind: List, items: null}}]}}"
    )
    assert [each.kind for each in found.workloads] == ["Pod", "Deployment"]


def test_a_directory_gives_its_manifests_in_order(file, tmp_path):
    for name in ("b.yml", "a.json", "notes.txt", "deep/c.yaml"):
        file({"name": name}, name=name)

    def names(recursive):
        return [d.value["name"] for d in documents_at([str(tmp_path)], recursive=recursive)]

    assert names(False) == ["a.json", "b.yml"]
    assert names(True) == ["a.json", "b.yml", "deep/c.yaml"]


def test_a_directory_without_manifests_is_refused(tmp_path):
    with pytest.raises(CommandError, match="-R looks in its subdirectories"):
        list(documents_at([str(tmp_path)], recursive=False))
