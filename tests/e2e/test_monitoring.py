"""The metrics and the alert rules, as promtool sees them."""

import re

import aiohttp
import orjson
import pytest
import yaml

from extender.sandbox import objects
from tests.support.kubectl import MANIFESTS
from tests.support.tools import promtool

FILE = MANIFESTS / "monitoring/alerts.yaml"
RULES = {each["alert"]: each for each in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}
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


@pytest.mark.parametrize("name", RULES)
def test_each_alert_fires_for_its_trouble_and_not_otherwise(name, tmp_path):
    (labels, series), rule = CASES[name], RULES[name]
    summary = re.sub(
        r"{{ \$labels.(\w+) }}", lambda m: labels[m[1]], rule["annotations"]["summary"]
    )
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}}

    def scenario(which, alerts):
        given = LEADER | {key: values[which] for key, values in series.items()}
        return {
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in given.items()],
            "alert_rule_test": [{"eval_time": "29m", "alertname": name, "exp_alerts": alerts}],
        }

    file = tmp_path / "test.json"
    tests = [scenario(0, [alert]), scenario(1, [])]
    file.write_bytes(orjson.dumps({"rule_files": [str(FILE)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", file)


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
    assert missing == {"extender_object_failures_total"}  # Its rule allows for that.
