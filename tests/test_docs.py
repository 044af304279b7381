import re
from pathlib import Path

import pytest
from pydantic.alias_generators import to_camel

from extender.cli.ironcore.commands import IronCoreSettings
from extender.cli.proxmox.settings import ProxmoxSettings
from extender.cli.settings import Settings
from extender.machines.ironcore.service import IronCoreService
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.service import ProxmoxService
from extender.server.app import make_app
from tests import reasons

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(heading, page="reference"):
    """The first two cells of each row of a table in the manual, without backticks."""
    section = (ROOT / f"docs/{page}.md").read_text().split(f"\n## {heading}\n")[1].split("\n#")[0]
    return {a: b.strip(" `") for a, b in re.findall(r"^\| `([^`]+)`[^|]*\|([^|]*)", section, re.M)}


def names_in(metrics):
    return {each.name + "_total" * (each.type == "counter") for each in metrics.collect()}


@pytest.mark.parametrize(
    ("page", "model"),
    [("reference", Settings), ("ironcore", IronCoreSettings), ("proxmox", ProxmoxSettings)],
)
def test_the_manual_has_every_setting_with_its_default(page, model):
    assert {name: value.lower() for name, value in table("Settings", page).items()} == {
        to_camel(name): "" if field.default in (None, []) else str(field.default).lower()
        for name, field in model.model_fields.items()
        if field.description != ""
    }


def test_the_machine_pages_have_every_metric_and_field():
    ironcore = IronCoreService(None, "default/lease", 15, 60)
    assert table("Metrics", "ironcore").keys() == names_in(ironcore.metrics)
    assert table("Metrics", "proxmox").keys() == names_in(ProxmoxService([]).metrics)
    assert list(table("Request", "proxmox")) == [f.alias for f in Request.model_fields.values()]


def test_the_reference_has_every_metric(world):
    make_app(world.service, 1)
    names = names_in(world.context.metrics)
    assert table("Metrics").keys() == names
    names |= {*table("Metrics", "ironcore"), *table("Metrics", "proxmox")}
    alerts = (ROOT / "manifests/monitoring/alerts.yaml").read_text()
    assert set(re.findall(r"(extender_\w+?)(?:_bucket)?\b", alerts)) <= names


@pytest.mark.parametrize(
    ("heading", "pattern"),
    [
        ("Annotations", r'(?:\{ANNOTATION_PREFIX\}|_ANNOTATION = "scheduling.extender/)([-\w]+)"'),
        (
            "Events",
            r'(?:Notice\(|_warn\(|reason, message = |(?:LED|SED|\nREASON) = )[^"]*"([A-Z]\w+)"',
        ),
    ],
)
def test_the_reference_has_every_annotation_and_event(heading, pattern):
    files = [*(ROOT / "extender/pods").rglob("*.py"), ROOT / "extender/kube/faults.py"]
    source = "".join(file.read_text() for file in files)
    listed = (
        name
        for name in table(heading)
        if name.startswith("scheduling.extender/") or "/" not in name
    )
    assert {name.removeprefix("scheduling.extender/").rstrip("…") for name in listed} == set(
        re.findall(pattern, source)
    )


def test_the_table_of_reasons_follows_from_the_rules():
    assert reasons.PAGE.read_text() == reasons.page(), "run `make reasons`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
