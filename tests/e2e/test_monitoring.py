"""The metrics and the alert rules, as promtool sees them."""

import re

import aiohttp
import orjson
import pytest

from extender.sandbox import objects
from tests.support.alerts import FILE, RULES
from tests.support.tools import promtool

LEADER = {'extender_waiting_pods{pod="a"}': "0x30", 'extender_waiting_machines{pod="m"}': "0x30"}
FAST, ALL = (f'extender_verb_seconds_bucket{{verb="filter",le="{le}"}}' for le in ("0.1", "+Inf"))
# For each alert: the labels that it fires with, and each series when it should and should not.
CASES = {
    "ExtenderHasNoLeader": ({}, {'extender_leading{pod="a"}': ("1 0x29", "1x30")}),
    "IronCoreSchedulerHasNoLeader": ({}, {'extender_leading{pod="m"}': ("1 0x29", "1x30")}),
    "ExtenderCacheIsStale": (
        {"kind": "Pod"},
        {'extender_cache_age_seconds{kind="Pod"}': ("0+60x30", "15x30")},
    ),
    "ExtenderFilterIsSlow": (
        {},
        {
            FAST: ("0+1x30", "0+9x30"),
            FAST.replace("0.1", "1"): ("0+10x30", "0+10x30"),
            ALL: ("0+10x30", "0+10x30"),
        },
    ),
    "ExtenderProviderIsFailing": (
        {"result": "failure"},
        {'extender_provider_calls_total{result="failure"}': ("0+1x30", "0 1x29")},
    ),
    "ClaimsArePinned": ({}, {"extender_pinned_claims": ("1x30", "0x25 1x5")}),
    "ClaimsAreStalled": ({}, {"extender_stalled_claims": ("1x30", "0x25 1x5")}),
    "ExtenderFailsOnObjects": (
        {"kind": "Pod"},
        {'extender_object_failures_total{kind="Pod"}': ("_x25 1x5", "_ 1x29")},
    ),
    "ExtenderRequeueMapIsFull": (
        {},
        {"extender_waiting_pods_dropped_total": ("0x25 1x5", "0 1x29")},
    ),
    "ProxmoxCannotBeRead": (
        {"cluster": "lab"},
        {'extender_cluster_readable{cluster="lab"}': ("0x30", "1x27 0x3")},
    ),
}


def filling(used="0+1x900", free="5000x900", unsized="0x900"):
    """By default a byte a minute, which leaves three and a half days."""
    return {
        'extender_class_bytes{pool="HDD",state="used"}': used,
        'extender_class_bytes{pool="HDD",state="free"}': free,
        'extender_class_pools{pool="HDD",state="unsized"}': unsized,
    }


def failing_over(series, value, minutes):
    """Five minutes before the end the leader stops, and after a missed scrape another leads."""
    return {
        series.replace("}", ',pod="a"}'): f"{value}x{minutes - 6} stale",
        series.replace("}", ',pod="b"}'): f"_x{minutes - 4} {value}x4",
    }


THIN = 'extender_thin_pool_written_ratio{node="n",pool="HDD thin"}'
STRANDED = 'extender_stranded_pods{node="n"}'
STEPS = 'extender_move_steps{command="drain",node="n",state="planned"}'
MIGRATING = 'extender_migrating_volumes{volume="v"}'
VIOLATIONS = 'extender_policy_violations{rule="r"}'
# For each alert: its labels, the minute of the test, and histories that fire it and that do not.
HISTORIES = {
    "StorageClassFillsWithinAWeek": (
        {"pool": "HDD"},
        900,
        [filling(), filling(free="9900x900"), filling(free="0x900")],
        [
            filling(free="10200x900"),
            filling(used="7x900", free="0x900"),
            filling(used="900-1x900"),
            filling(used="7x900", free="5000x700 10x200"),  # A node has died.
            filling(used="_x600 0+1x300"),  # The cluster is new.
            filling(unsized="1x900"),
        ],
    ),
    "ThinPoolIsNearlyFull": (
        {"node": "n", "pool": "HDD thin"},
        30,
        [{THIN: "0.8x30"}, failing_over(THIN, 0.9, 30)],
        [{THIN: "0.79x30"}, {THIN: "0.9x25 0.5x5"}],
    ),
    "PodsAreStranded": (
        {"node": "n"},
        30,
        [{STRANDED: "2x30"}, failing_over(STRANDED, 2, 30)],
        [{STRANDED: "_x20 2x10"}, {STRANDED: "2x25 stale"}],
    ),
    "MoveIsStuck": (
        {"command": "drain", "node": "n"},
        90,
        [{STEPS: "3x90"}, {STEPS: "4x10 3x80"}, failing_over(STEPS, 3, 90)],
        [
            {STEPS: "5x30 4x30 3x30"},
            {STEPS: "_x60 3x30"},
            {STEPS: "3x80 stale"},
            {STEPS: "3x90", STEPS.replace('"n"', '"ahead"'): "5x30 4x30 3x30"},
        ],
    ),
    "MigrationIsStuck": (
        {"volume": "v"},
        90,
        [{MIGRATING: "1x90"}, failing_over(MIGRATING, 1, 90)],
        [{MIGRATING: "1x45 stale", MIGRATING.replace('"v"', '"next"'): "_x45 1x45"}],
    ),
    "PolicyIsViolated": (
        {"rule": "r"},
        30,
        [{VIOLATIONS: "1x30"}, failing_over(VIOLATIONS, 1, 30)],
        [{VIOLATIONS: "0x30"}, {VIOLATIONS: "0x20 1x10"}],
    ),
}
for name, (labels, series) in CASES.items():
    firing, quiet = ({key: values[at] for key, values in series.items()} for at in (0, 1))
    HISTORIES[name] = (labels, 29, [LEADER | firing], [LEADER | quiet])


@pytest.mark.parametrize("name", RULES)
def test_each_alert_fires_for_its_trouble_and_not_otherwise(name, tmp_path):
    (labels, minute, firing, quiet), rule = HISTORIES[name], RULES[name]
    annotations = {
        key: re.sub(r"{{ \$labels.(\w+) }}", lambda m: labels[m[1]], text)
        for key, text in rule["annotations"].items()
    }
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}

    def scenario(given, alerts):
        return {
            "name": str(given),
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in given.items()],
            "alert_rule_test": [
                {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": alerts}
            ],
        }

    # promtool evaluates every rule of a file at every minute.
    rules, file = tmp_path / "rules.json", tmp_path / "test.json"
    rules.write_bytes(orjson.dumps({"groups": [{"name": "one", "rules": [rule]}]}))
    tests = [scenario(each, [alert]) for each in firing] + [scenario(each, []) for each in quiet]
    file.write_bytes(orjson.dumps({"rule_files": [str(rules)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", file)


def test_the_rule_file_is_valid():
    assert f"SUCCESS: {len(RULES)} rules found" in promtool("check", "rules", FILE)


async def test_the_metrics_pass_promtool_and_have_what_the_rules_read(cluster):
    await cluster.add_nodes(1, 10)
    await cluster.start()
    await cluster.submit([objects.claim("data", "1Gi")])
    await cluster.bound(1)
    async with aiohttp.request("GET", f"{cluster.extender.probe_url}/metrics") as response:
        metrics = await response.text()
    promtool("check", "metrics", stdin=metrics)
    of_machines = {"extender_waiting_machines", "extender_cluster_readable"}
    read = set(re.findall(r"extender_\w+", FILE.read_text())) - of_machines
    missing = read - set(re.findall(r"^extender_\w+", metrics, re.MULTILINE))
    # Only trouble, or a thin pool, gives these a series. Their rules allow for that.
    assert missing == {
        "extender_object_failures_total",
        "extender_thin_pool_written_ratio",
        "extender_stranded_pods",
        "extender_move_steps",
        "extender_migrating_volumes",
    }
    assert missing <= set(re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))
