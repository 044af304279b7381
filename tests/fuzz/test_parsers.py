"""Every parser gives a value or its own error, whatever it is fed. `make fuzz` runs longer."""

import asyncio
import contextlib
import copy
import json
from pathlib import Path
from random import Random

import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from extender.advice.manifests.objects import contents_of
from extender.cli import setting_types
from extender.errors import CommandError
from extender.kube import kubectl_yaml, outline
from extender.kube.fields import Fields, Undecodable
from extender.kube.quantity import format_bytes, parse_quantity
from extender.kube.selectors import parse_selector
from extender.machines.ironcore.records import read_machine, read_pool
from extender.machines.proxmox import id_patterns
from extender.machines.proxmox.errors import BadField
from extender.machines.proxmox.request import fields_in, read_request
from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY, TOLERATIONS
from extender.pods.framework.plugin import BindError
from extender.pods.policies.annotations import parse_annotations
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node
from extender.server import wire
from extender.yaml_files import documents_in
from tests.support import ironcore, random_clusters
from tests.support.advice import ask
from tests.support.world import NODES, World, with_uid

RECORDED = Path(__file__).parents[1] / "data" / "wire"


def made_of(*tokens):
    """Text that is mostly of a grammar's own tokens, and so gets past its first check."""
    piece = st.sampled_from(tokens)
    return st.lists(piece | piece | piece | st.text(max_size=2), max_size=14).map("".join)


NUMBERS = ("0", "1", "9" * 30, "9" * 400, ".", "-", "+", "e", "E", " ", "inf", "nan", "_", "٣")
YAML = made_of(
    *(
        "[",
        "]",
        "{",
        "}",
        ",",
        ": ",
        "- ",
        "\n",
        "  ",
        "? ",
        "&a ",
        "*a",
        "<<: ",
        "=",
        "#",
        "|",
        ">",
    ),
    *("name", "limit", '"', "'", '"\\U', '"\\ud800"', "FFFFFFFF", "\t", "\x85", "\ufeff", "\x00"),
    *("%YAML 1.3\n", "%YAML 1.1\n", "%TAG ! x\n", "---\n", "...\n", "2026-02-30", "0x_", "1:1"),
    *("!!bool ", "!!int ", "!!binary ", "!!set ", "!!omap ", "!!timestamp ", "!<%ff> ", "!x "),
)
SELECTORS = made_of(
    "a", "b/", "=", "==", "!=", "!", " in ", " notin ", "(", ")", ",", ">", "1", " "
)
SCALARS = (
    st.none()
    | st.booleans()
    | st.sampled_from([0, -1, 2**31, 2**63 - 1, -(2**63), 1e308, 0.5])
    | st.sampled_from(["", "a", "..", "a/b", "true", "9e999", "-1", "x" * 300, "[", "{}", "[1]"])
    | st.text(max_size=4)
)
JSON = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text('a"\\[]{},é', max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@st.composite
def mutated(draw, original):
    """It, with any value in place of one to three of its parts."""
    root = [copy.deepcopy(original)]
    for _ in range(draw(st.integers(1, 3))):
        parent, key = root, 0
        while type(parent[key]) in (dict, list) and parent[key]:
            parent = parent[key]
            key = draw(
                st.sampled_from(list(parent) if type(parent) is dict else range(len(parent)))
            )
            if not draw(st.integers(0, 5)):
                break
        parent[key] = draw(SCALARS | JSON)
    return root[0]


@st.composite
def damaged(draw, original):
    text = bytearray(original)
    junk = st.sampled_from([b"", b"[", b"]", b"{", b"}", b'"', b"\\", b",", b"\xff", b"[" * 1100])
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text[at : at + draw(st.integers(0, 4))] = draw(junk)
    return bytes(text)


def outcome(parse, *arguments, errors=ValueError):
    try:
        return parse(*arguments)
    except errors as error:
        assert str(error), "an error names its cause"  # noqa: PT017
        return None


@given(names=made_of("a", ",", "\n", " "), rules=YAML, peers=SELECTORS, which=st.integers(0, 2))
def test_annotations(names, rules, peers, which):
    texts = [text * (at == which) for at, text in enumerate([names, rules, peers])]
    if annotations := outcome(parse_annotations, *texts):
        assert all(annotations.policies)
        assert all(rule.name.encode() for rule in annotations.rules)


@given(st.lists(st.text(min_size=1).map(str.strip).filter(bool), max_size=3), st.booleans())
def test_rules_in_json_read_back_as_written(names, escaped):
    names = [name for name in names if name.isprintable() and not set(name) & set("[{")]
    text = json.dumps([{"name": name} for name in names], ensure_ascii=escaped)
    assert [rule.name for rule in parse_annotations("", text, "").rules] == names


@given(SELECTORS, st.dictionaries(st.sampled_from("ab"), st.sampled_from(["", "a", "1"])))
def test_selectors(text, labels):
    if selector := outcome(parse_selector, text):
        assert not selector.problem
        assert selector.matches(labels) == all(r.matches(labels) for r in selector.requirements)


@given(made_of(*NUMBERS, "Ki", "Ei", "m", "k", "i"))
def test_quantities(text):
    if (size := outcome(parse_quantity, text)) is not None and 0 <= size < 2**63:
        assert parse_quantity(format_bytes(size).removesuffix(" bytes")) >= size


SETTINGS = ["Duration", "Size", "Listen", "Remote", "Providers", "Names", "Number", "Count"]
ADAPTERS = {name: TypeAdapter(getattr(setting_types, name)) for name in SETTINGS}


@pytest.mark.parametrize("kind", SETTINGS)
@given(value=made_of(*NUMBERS, "s", "ms", "h", "y", "µs", "Mi", ":", "[", "]", "=", ",") | JSON)
def test_durations_and_the_other_kinds_of_setting(kind, value):
    read = outcome(ADAPTERS[kind].validate_python, value, errors=ValidationError)
    if kind == "Duration" and read is not None:
        assert 0 <= read < float("inf")


@given(YAML)
@example("%YAML 1.3\n---\n[]")
@example("!!bool x")
@example('"\\UFFFFFFFF"')
def test_yaml_files(text):
    documents = outcome(documents_in, text.encode(), "the file", errors=CommandError)
    assert None not in (documents or ())


@given(JSON, st.integers(1, 9), st.booleans())
def test_an_outline_has_what_orjson_reads(value, chunk, indented):
    def opened(each):
        if not isinstance(each, outline.Piece):
            return each
        members = each.opened()
        assert orjson.loads(each.text) is not None
        if each.is_list:
            return [opened(member) for member in members]
        return {key: opened(member) for key, member in members.items()}

    text = orjson.dumps(value, option=orjson.OPT_INDENT_2 * indented)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "CHUNK", chunk)
        assert opened(outline.outline(text, deepest=100)) == value


@given(st.lists(st.fixed_dictionaries({"x": JSON}), max_size=4), st.integers(1, 9))
def test_a_list_splits_into_its_items_however_it_arrives(items, chunk):
    metadata = {"continue": '"]}', "nested": {}}
    text, splitter = orjson.dumps({"items": items, "metadata": metadata}), outline.ItemSplitter()
    chunks = (text[at : at + chunk] for at in range(0, len(text), chunk))
    assert [orjson.loads(item) for each in chunks for item in splitter.feed(each)] == items
    assert orjson.loads(splitter.envelope) == {"items": [0] * len(items), "metadata": metadata}


@given(damaged(orjson.dumps({"type": "ADDED", "object": objects.pod("p", "c")})))
def test_damaged_events(line):
    assert isinstance(outline.salvage(line), dict | list | str | Undecodable)


BODIES = {
    verb: orjson.loads((RECORDED / f"{verb}.json").read_bytes()) for verb in ("filter", "bind")
}
POD = BODIES["filter"]["Pod"]
REQUESTS = [
    (wire.NodesRequest, BODIES["filter"]),
    (wire.NodesRequest, {"Pod": objects.pod("p"), "Nodes": {"items": [objects.node("a")] * 2}}),
    (wire.NodesRequest, {"Pod": objects.pod("p"), "NodeNames": list(map(str, range(400)))}),
    (wire.PreemptRequest, orjson.loads((RECORDED / "preempt.json").read_bytes())),
    (wire.PreemptRequest, {"Pod": objects.pod("p"), "NodeNameToVictims": {"a": {"Pods": [POD]}}}),
    (wire.BindRequest, BODIES["bind"]),
]


@pytest.mark.parametrize(("model", "original"), REQUESTS)
@given(data=st.data())
def test_a_body_reads_the_same_in_pieces_as_in_one_go(model, original, data):
    body = data.draw(mutated(original).map(orjson.dumps) | damaged(orjson.dumps(original)))

    def read():
        call = outcome(wire.decode, body, model, errors=wire.BadRequest)
        pod = getattr(call, "pod", None)
        assert not (pod and pod.problem)
        return call and [getattr(call, name, None) for name in ("pod", "names", "victims", "uid")]

    in_one_go = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "SMALL_BODY", 0)
        assert read() == in_one_go


@given(data=st.data(), count=st.sampled_from([2, 400]))
def test_the_usual_offer_reads_as_the_model_reads_it(data, count):
    pod = {part: objects.pod("p", "c")[part] for part in ("metadata", "spec")}
    original = {"Pod": pod, "Nodes": None, "NodeNames": ["n"] * count}
    body = data.draw(mutated(original).map(orjson.dumps) | damaged(orjson.dumps(original)))
    offer = outcome(wire.decode_offer, body, errors=wire.BadRequest)
    call = outcome(wire.decode, body, wire.NodesRequest, errors=wire.BadRequest)
    assert (offer and (offer.pod, offer.names)) == (call and (call.pod, call.names))


def claim(name, storage_class, annotations=None, **spec):
    raw = objects.claim(name, GIB, storage_class, **spec)
    return merged(raw, {"metadata": {"annotations": annotations or {}}})


TERM = {"key": "zone", "operator": "In", "values": ["x"]}
ANNOTATIONS = {"policies": "near", "rules": "[{name: topology-distance}]", "peers": "app=db"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
WITH_AFFINITY = {
    "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [TERM]}]}},
    "podAffinity": {REQUIRED: [{"labelSelector": {"matchExpressions": [TERM]}}]},
}
PODS = [
    objects.pod(
        "new", "new", "thin", "disk", annotations=ANNOTATIONS, labels={"app": "web"}, priority=1
    ),
    objects.pod("old", "old", "restore", "clone"),
    objects.pod("pair", "pair", affinity=WITH_AFFINITY, tolerations=[{"operator": "Exists"}]),
    merged(objects.pod("evicts", "new"), {"status": {"nominatedNodeName": "a"}}),
    merged(
        objects.pod("db", nodeName="a", labels={"app": "db"}),
        {"metadata": {"finalizers": ["constraint.ciena.com/remove-underlay_x"]}},
    ),
]
STORED = [
    *PODS,
    *(objects.zoned_node(name, "x") for name in NODES[:1]),
    *(storage_node(n, {"HDD": Pool(99 * GIB, {"lv": GIB}, thin_size=9 * GIB)}) for n in "ab"),
    disk_node("a", {"HDD": Disks([GIB, 2 * GIB])}),
    objects.disk_volume("raw", GIB, "a"),
    objects.storage_class("hdd"),
    objects.disk_class("raw", minCap="1"),
    *(claim(name, kind) for name, kind in [("new", "hdd"), ("thin", "thin"), ("disk", "raw")]),
    claim("pair", "mirrored", {AFFINITY: "{}", TOLERATIONS: "[]", SELECTED_NODE: "a"}),
    claim("restore", "hdd", dataSource=objects.snapshot_source("s")),
    claim("clone", "hdd", {SELECTED_NODE: "a"}, dataSource=objects.clone_source("old")),
    objects.bound_claim("old", GIB, "pv"),
    objects.persistent_volume("pv", GIB, handle="lv"),
    objects.local_volume("lv", GIB, ["a"], group="g"),
    objects.replica("lv", "a"),
    objects.volume_group("g", ["old"], ["a"]),
    objects.snapshot("s", "old"),
    objects.local_snapshot("s", "lv", GIB, ["a"]),
    objects.snapshot_content("s", "handle"),
    csi.csi_driver(),
    csi.csi_class(),
    csi.figure("f", "lvm", {"kubernetes.io/hostname": "a"}, 9 * GIB),
    csi.local_persistent_volume("csi", GIB, "lvm", {"kubernetes.io/hostname": "a"}),
    claim("published", "lvm"),
    claim("published-copy", "lvm", dataSource=objects.snapshot_source("s")),
    objects.pod("csi", "published", "published-copy"),
    objects.policy("near", ("topology-distance", "node", "zone")),
    objects.offer("o", ["near"], objects.target(app="web"), objects.target("Endpoint")),
    objects.new("Endpoints", "a", metadata={"labels": {"a": "b"}}),
    objects.new("Service", "s", metadata={"labels": {"a": "b"}}),
]


@given(st.data())
def test_no_stored_object_makes_the_extender_fail(data):
    original = with_uid(data.draw(st.sampled_from(STORED)))
    changed = data.draw(mutated(original).filter(lambda each: type(each) is dict))
    # The API server sees to these.
    identity = {k: v for k, v in original["metadata"].items() if k in ("name", "namespace", "uid")}
    changed = merged(changed, {"kind": original["kind"], "metadata": identity})
    world = World(provider_budget="0s")
    world.context.wait_budget.spend(1)
    world.context.signals.wait = lambda *_: asyncio.sleep(0)
    world.add(*STORED, changed)

    async def use():
        for pod in list(world.context.pods):
            await world.pipeline.filter(pod, NODES)
            await world.pipeline.prioritize(pod, NODES)
            await world.pipeline.preempt(pod, NODES)
            with contextlib.suppress(BindError):
                await world.service.binder.bind(pod.key, pod.uid, "a")
        await world.woken()
        world.advance(1000)
        await world.service.policies.close()

    asyncio.run(use())
    assert [each.message for each in world.notices if each.reason == "InternalError"] == []
    assert world.metric("extender_object_failures_total", kind="none") is None


@pytest.mark.parametrize(
    ("read", "original"),
    [(read_machine, with_uid(ironcore.machine("m"))), (read_pool, ironcore.pool("p", x=1))],
)
@given(data=st.data())
def test_ironcore_s_objects(read, original, data):
    record = outcome(read, Fields(data.draw(mutated(original))))
    assert record is None or min(getattr(record, "slots", {}).values(), default=0) >= 0


PATTERNS = made_of(*"^$.*+?|()[]-019\\d", "{2}", "{2,}", "(?:", "(?i)", "[^", "[:digit:]", "\\b")


@given(PATTERNS, st.sampled_from(["vmidRegex", "nodeRegex", "vmidRange"]))
def test_proxmox_patterns(pattern, field):
    fields = {"name": "vm", "cores": 1, "memoryMiB": 1, field: pattern}
    request = outcome(read_request, fields, errors=BadField)
    if request and request.vmid_regex:
        vmid = next(id_patterns.IdPattern(request.vmid_regex).ids_from(0))
        assert id_patterns.FIRST_ID <= vmid <= id_patterns.LAST_ID


VM = {"name": "vm", "cores": 1, "memoryMiB": 1, "allowedNodes": ["a"], "vmid": 100, "group": "g"}


@given(mutated(VM).map(orjson.dumps) | damaged(orjson.dumps(VM)))
def test_proxmox_requests(body):
    request = outcome(lambda: read_request(fields_in(body)), errors=BadField)
    assert request is None or request.cpus >= 1


@given(YAML)
def test_manifests(text):
    def read():
        return contents_of(kubectl_yaml.documents_in(text.encode(errors="surrogatepass"), "f"))

    outcome(read, errors=CommandError)


WORKLOAD = random_clusters.stateful_set(
    random_clusters.pod(
        Random(0), "w", *random_clusters.OF_THE_NODE, *random_clusters.OF_THE_NEIGHBOURS
    ),
    2,
    objects.claim("data", "1Gi"),
)


@given(mutated(WORKLOAD), st.sampled_from(["fit", "explain"]))
def test_a_workload_is_judged_or_refused(tmp_path_factory, workload, command):
    world, file = World(), tmp_path_factory.getbasetemp() / "workload.json"
    world.nodes()
    world.add(*(random_clusters.node(Random(name), name) for name in NODES))
    file.write_text(json.dumps(workload))
    if answer := outcome(asyncio.run, ask(world, command, "-f", file), errors=CommandError):
        assert "Not checked" in answer.text
