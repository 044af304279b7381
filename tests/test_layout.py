"""What the import contracts in pyproject.toml cannot say."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from extender.engine.rules import Rule
from extender.pods.simulation.placement import FILTER_RULES

ROOT = Path(__file__).parents[1]


def sources(folder):
    return [file for file in (ROOT / folder).rglob("*.py") if "_pb2" not in file.name]


@pytest.mark.parametrize("folder", ["extender/engine", "extender/pods/volumes"])
def test_it_has_no_word_of_a_driver(folder):
    words = re.compile("hwameistor|LocalVolume|LocalStorageNode|LocalDisk", re.IGNORECASE)
    assert sources(folder)
    assert [file.name for file in sources(folder) if words.search(file.read_text())] == []


def test_nothing_imports_a_private_module_or_name():
    imported = [
        f"{getattr(node, 'module', '')}.{each.name}"
        for file in sources("extender")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
    ]
    assert [name for name in imported if re.search(r"\._(?!_)", name)] == []


def test_every_rule_is_in_a_list_and_every_refusal_comes_from_a_rule(world):
    files = sources("extender/pods")
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    defined = {value for value in values if isinstance(value, Rule)}
    listed = {*world.service.volumes.rules, *world.pipeline.rules.values(), *FILTER_RULES}
    assert defined == listed | {
        rule for rule in defined if not rule.check and rule.name in world.pipeline.rules
    }
    assert [file.name for file in files if re.search(r"\bRefusal\(", file.read_text())] == []
