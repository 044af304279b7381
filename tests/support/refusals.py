"""Compares pending's causes with kube-scheduler's own count of nodes by reason."""

import re
from collections import Counter

from extender.pods.scheduling.data_node_causes import plainly

STAGES = [
    {"cordon": "were unschedulable"},
    {"taint": "untolerated taint"},
    {"node-affinity": "Pod's node affinity/selector"},
    {"ports": "free ports"},
    {
        "cpu": "Insufficient cpu",
        "memory": "Insufficient memory",
        "resources": "Insufficient example.com|Too many pods",
    },
    {"binding": "persistent volumes to bind|PersistentVolume's node affinity|volume node affinity"},
    {"spread": "topology spread"},
    {"pod-affinity": "affinity rules"},
]
"""Each filter's causes, with its words for them. It stops at a node's first filter that fails."""
OUT_OF_TURN = "didn't satisfy plugin|enough free storage"
"""For these nodes it does not say whether another filter, which we check sooner, fails too."""
OURS = "node(s) refused"
_KNOWN = {rule: words for stage in STAGES for rule, words in stage.items()}


def counts_in(message):
    listed = message.partition("nodes are available: ")[2]
    listed = re.split(r"\.(?: no new claims| preemption:|$)", listed)[0]
    _, *parts = re.split(r"(?:^|, )(\d+) (?=node\(s\)|Insufficient|Too many)", listed)
    return dict(zip(parts[1::2], map(int, parts[::2]), strict=True))


def differences(waiting, message, data_nodes, version=(1, 34)):
    """`data_nodes` has the Node objects of the nodes with the pod's volumes, or None if gone."""
    theirs, first = counts_in(message), waiting["causes"][0]
    by_filter = [each for each in waiting["causes"] if not each["namesNodes"]]
    if first["namesNodes"] != (data_nodes is not None):
        yield f"its data is on {data_nodes and list(data_nodes)}"
    elif data_nodes is not None:
        yield from _on_data_nodes(first, by_filter, data_nodes)
    # Kubernetes 1.30 says nothing of the nodes that a plugin rules out before the filters run.
    unmentioned = 0
    if version < (1, 32) and theirs:
        unmentioned = max(int(re.match(r"0/(\d+) nodes", message)[1]) - sum(theirs.values()), 0)
    yield from _in_counts(by_filter, theirs, unmentioned)


def _in_counts(causes, theirs, unmentioned):
    def count(words):
        return sum(nodes for reason, nodes in builtin.items() if re.search(words, reason))

    own = {plainly(reason): n for reason, n in theirs.items() if reason.startswith(OURS)}
    builtin = {reason: n for reason, n in theirs.items() if not reason.startswith(OURS)}
    ours, slack = Counter(), count(OUT_OF_TURN) + unmentioned
    for each in causes:
        ours[each["rule"] if each["rule"] in _KNOWN else each["reason"]] += each["nodes"]
    for stage in STAGES:
        # One filter can give a node several reasons.
        each_reason = [n for why, n in builtin.items() if re.search("|".join(stage.values()), why)]
        if sum(ours[rule] for rule in stage) < max(each_reason, default=0):
            yield f"too few nodes fail {list(stage)}"
        for rule, words in stage.items():
            if ours[rule] > count(words) + slack:
                yield f"too many nodes fail {rule}"
    for reason in (ours.keys() - _KNOWN.keys()) | own.keys():
        if not own.get(reason, 0) <= ours[reason] <= own.get(reason, 0) + slack:
            yield f"{ours[reason]} nodes fail {reason!r}"


def _on_data_nodes(first, by_filter, data_nodes):
    if not data_nodes:
        expected = {"volumes-apart"}
    elif up := [each for each in data_nodes.values() if each and _is_ready(each)]:
        cordoned = all(each.get("spec", {}).get("unschedulable") for each in up)
        expected = {each["rule"] for each in by_filter} - {"replica"}
        # No node fails for its cordon if the pod tolerates that.
        expected = {"cordon"} if cordoned and "cordon" in expected else expected - {"cordon"}
    else:
        expected = {"node-not-ready" if any(data_nodes.values()) else "node-gone"}
    if first["rule"] not in expected:
        yield f"the cause on its data's nodes is one of {expected}"
    if not all(f"on {name}, which" in first["reason"] for name in data_nodes):
        yield f"its data is on {list(data_nodes)}"


def _is_ready(node):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in node["status"]["conditions"])
