"""Packed names and their cache, against plain lists and dictionaries."""

import itertools
from random import Random

import numpy as np
import orjson
import pytest

from extender.engine import name_cache
from extender.engine.nodes import Column, NodeIndex
from extender.engine.packed_names import FEWEST, PackedNames

MANY = [f"n{number}" for number in range(FEWEST)]


def random_names(random, count, longest):
    return ["".join(random.choices("ab,]: ", k=random.randint(0, longest))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_packed_names_and_any_part_of_them_read_as_the_list_does(seed):
    random = Random(seed)
    names = random_names(random, 4 * FEWEST, 5)
    packed = PackedNames.of(orjson.dumps(names))
    while isinstance(packed, PackedNames):
        assert (list(packed), len(packed), packed[-1]) == (names, len(names), names[-1])
        assert packed == names != [*names[1:], "other"] != packed
        keep = [random.random() < 0.7 for _ in names]
        packed, names = packed.where(np.array(keep)), list(itertools.compress(names, keep))
    assert packed == names


@pytest.mark.parametrize(
    "odd",
    [
        *(b"", b"1", b"null", b'["a"]', b'{"a":"b"}', b'"a" ', b'"a":"b"', b'"a""b"', b'"a'),
        *(b'"\\""', b'"\n"', '"é"'.encode(), b'"\xff"'),
    ],
)
@pytest.mark.parametrize("at", [0, 7, FEWEST])
def test_only_a_plain_list_of_strings_is_packed(odd, at):
    items = [orjson.dumps(name) for name in MANY]
    assert PackedNames.of(b"[%b]" % b",".join(items))
    assert PackedNames.of(b"[%b]" % b",".join([*items[:at], odd, *items[at:]])) is None


@pytest.mark.parametrize("hash_bits", [3, 64])
@pytest.mark.parametrize("seed", range(5))
def test_the_cache_finds_what_the_dictionary_finds(seed, hash_bits, monkeypatch):
    monkeypatch.setattr(name_cache, "MULTIPLIERS", name_cache.MULTIPLIERS << 64 - hash_bits)
    random, index, names = Random(seed), NodeIndex(), []
    cache = name_cache.NameCache(index.positions)
    for longest in (7, 8, 9, 3, 40, 256, 300):
        names += random_names(random, FEWEST, longest)
        for _ in range(3):
            for name in random.sample(names, 100):
                index.add(name)
            offered = random.sample(names, random.randint(FEWEST, len(names)))
            found = cache.positions(PackedNames.of(orjson.dumps(offered)))
            assert found.tolist() == index.positions(offered).tolist()


def test_each_name_is_looked_up_once_however_the_samples_fall():
    index, asked = NodeIndex(), []
    names = [f"ip-10-0-{n // 250}-{n % 250}.eu-west-1.compute.internal" for n in range(5000)]
    index.admit(names)
    cache = name_cache.NameCache(lambda some: asked.append(len(some)) or index.positions(some))
    random = Random(0)
    for offer in (*(random.sample(names, 500) for _ in range(20)), names, names[::-1]):
        found = cache.positions(PackedNames.of(orjson.dumps(offer)))
        assert found.tolist() == index.positions(offer).tolist()
    assert sum(asked) == 5000


def test_a_column_keeps_its_values_and_covers_each_node_that_is_added():
    index = NodeIndex()
    column, unread = Column(index, np.int64), Column(index, np.int64)
    for number in range(1, 20):
        at = index.add(f"n{number}")
        column.values[at] = number
        assert column.values.tolist() == list(range(number + 1))
    assert unread.values.tolist() == [0] * 20
