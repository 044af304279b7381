import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightkube.utils.quantity import parse_quantity as independent_parser

from extender.kube.quantity import format_bytes, parse_quantity


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1Gi", 2**30),
        ("1.5Gi", 3 * 2**29),
        ("1G", 10**9),
        ("1k", 1000),
        ("1E", 10**18),
        ("1Ei", 2**60),
        ("1E3", 1000),
        ("12e-1", 2),
        ("1288490188800m", 1288490189),
        ("1n", 1),
        (".5Ki", 512),
        ("+5.Mi", 5 * 2**20),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_quantities_are_exact(text, expected):
    assert parse_quantity(text) == expected


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1gi", "1K", "1 Gi", "1e", "1e99999", "1.2.3"])
def test_what_is_not_a_quantity_is_refused(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@given(
    number=st.decimals(0, 10**6, places=3),
    suffix=st.sampled_from(["", *"mkMGTP", "Ki", "Mi", "Gi", "Ti", "Pi", "e3", "e+9", "e-2"]),
)
def test_an_independent_parser_agrees(number, suffix):
    text = f"{number.normalize():f}{suffix}"
    assert parse_quantity(text) == math.ceil(independent_parser(text))


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 bytes"), (100 * 2**30, "100Gi"), (3 * 2**29, "1.5Gi"), (2**30 + 1, "1.01Gi")],
)
def test_sizes_are_never_understated(size, text):
    assert format_bytes(size) == text
