import re
import shlex
import tomllib

import orjson
import pytest
import yaml
from pydantic.alias_generators import to_camel

from extender.cli.ironcore.commands import IronCoreSettings
from extender.cli.main import build_parser
from extender.cli.proxmox.settings import ProxmoxSettings
from extender.cli.settings import Settings
from extender.machines.ironcore.service import IronCoreService
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.service import ProxmoxService
from extender.server.app import make_app
from tests import reasons
from tests.support.alerts import RULES
from tests.support.manual import PAGES, ROOT, anchors, commands

CHART = ROOT / "manifests/chart"
RUNBOOKS = ROOT / "docs/runbooks.md"
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)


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
            r"(?:Notice\(|(?:_|context\.)warn\(|reason, message = |(?:LED|SED|\nREASON) = "
            r'|\nVIOLATED|"Normal",\s+"reason")[^"]*"([A-Z]\w+)"',
        ),
    ],
)
def test_the_reference_has_every_annotation_and_event(heading, pattern):
    files = [*(ROOT / "extender/pods").rglob("*.py")]
    files += [ROOT / "extender/kube/faults.py", ROOT / "extender/moves/cures.py"]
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


def exists(folder, target):
    path, _, anchor = target.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


@each_page
def test_links_lead_to_files_and_headings_in_the_repository(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    targets = [page.name + each if each.startswith("#") else each for each in links]
    assert [each for each in targets if not exists(page.parent, each)] == []
    assert all((page.parent / each).resolve().is_relative_to(ROOT.resolve()) for each in targets)


def test_the_pages_that_source_and_manifests_mention_exist():
    mentions = {
        mention
        for folder in ("extender", "manifests", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".json", ".tpl", ".txt", ".proto")
        for mention in re.findall(r"(?<![\w/])docs/[-\w]+\.md(?:#[-\w]+)?", file.read_text())
    }
    assert mentions
    assert [each for each in mentions if not exists(ROOT, each)] == []


def test_the_runbooks_list_each_alert_with_the_heading_that_it_links_to():
    rows = re.findall(r"^\| (`.+`) \| \[.+\]\((.*)#(.+)\) \|$", RUNBOOKS.read_text(), re.M)
    listed = {
        alert: f"docs/{page or RUNBOOKS.name}#{anchor}"
        for alerts, page, anchor in rows
        for alert in re.findall(r"\w+", alerts)
    }
    assert listed == {alert: rule["annotations"]["runbook_url"] for alert, rule in RULES.items()}


def command_lines(program):
    """The arguments of each call of a program that the manual shows, with the page."""
    return [
        (page.name, shlex.split(call[1], comments=True))
        for page in PAGES
        for line in commands(page)
        if (call := re.search(rf"(?:^|\| ){program} ([^|&]+)", line))
    ]


def test_each_extender_command_line_parses(capsys):
    """Optional parts are tried one at a time. A command's bare name needs only to exist."""
    numbers = dict.fromkeys(["N", "PERCENT", "SECONDS"], "1")
    calls = command_lines("extender")
    assert len(calls) > 50
    refused = []
    for page, words in calls:
        line = " ".join(words).replace("…", "")
        required = re.sub(r"\[.*?\]", "", line).split()
        for optional in ["", *re.findall(r"\[(.*?)\]", line)]:
            arguments = [numbers.get(word, word) for word in (*required, *optional.split())]
            try:
                build_parser(arguments[0]).parse_args(arguments + ["--help"] * (len(words) == 1))
            except SystemExit as stop:
                if stop.code:
                    refused.append((page, line, capsys.readouterr().err))
    assert refused == []


def test_each_make_target_exists_and_is_in_the_manual():
    shown = {word for _, words in command_lines("make") for word in words if "=" not in word}
    assert shown == set(re.findall(r"^([-a-z]+):", (ROOT / "Makefile").read_text(), re.M))


def chart_values(schema, definitions, prefix=""):
    """The dotted names of the values, down to those that are passed on whole."""
    for name, each in schema["properties"].items():
        value = definitions.get(each.get("$ref", "").rpartition("/")[2], each)
        if "properties" in value and name != "settings":
            yield from chart_values(value, definitions, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_the_manual_has_exactly_the_chart_s_values():
    schema = orjson.loads((CHART / "values.schema.json").read_bytes())
    values = set(chart_values(schema, schema["definitions"]))
    section = (ROOT / "docs/install.md").read_text().split("\n## Values\n")[1].split("\n#")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]+)", section, re.M))
    assert set(re.findall(r"`(.+?)`", first_cells)) == values
    our_installs = [words for _, words in command_lines("helm") if "manifests/chart" in words]
    assert our_installs
    assert {w.partition("=")[0] for words in our_installs for w in words if "=" in w} <= values


def test_the_package_and_the_chart_describe_themselves_as_the_readme_does():
    description = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["description"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["description"] == description
    assert f"\n{description}.\n" in (ROOT / "README.md").read_text()
