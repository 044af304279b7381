"""Small clusters and workloads that use every filter, drawn from a random source."""

from extender.sandbox import objects
from extender.sandbox.objects import GIB, merged

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
APPS = ["web", "db", "cache"]
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]


def node(random, name):
    labels = {"tier": random.choice(["fast", "slow"]), "cores": str(random.randint(1, 9))}
    if random.random() < 0.9:
        labels[ZONE] = random.choice("xyz")
    room = {
        "cpu": str(random.choice([2, 4, 8])),
        "memory": f"{random.choice([4, 8, 16])}Gi",
        "pods": str(random.choice([3, 110, 110])),
        "example.com/gpu": str(random.choice([0, 0, 2])),
    }
    taint = {"key": "team", "value": random.choice("ab"), "effect": random.choice(EFFECTS)}
    spec = {"unschedulable": random.random() < 0.12, "taints": [taint] * (random.random() < 0.25)}
    status = {"capacity": room, "allocatable": room}
    return merged(objects.node(name, labels=labels), {"spec": spec, "status": status})


def _container(random, name, **fields):
    amounts = {
        "cpu": random.choice(["100m", "0.5", "1", "1500m"]),
        "memory": random.choice(["256Mi", "1G", "3Gi"]),
    }
    resources = {random.choice(["requests", "requests", "limits"]): amounts}
    return {"name": name, "image": "pause", "resources": resources, **fields}


def _selector(random, app):
    listed = {"key": "app", "operator": random.choice(["In", "NotIn"]), "values": [app]}
    return random.choice([{"matchLabels": {"app": app}}] * 3 + [{"matchExpressions": [listed]}])


def _term(random, app):
    scope = random.choice([{}, {}, {}, {"namespaces": ["elsewhere"]}, {"namespaceSelector": {}}])
    key = random.choice([HOST, ZONE])
    return {"labelSelector": _selector(random, app), "topologyKey": key, **scope}


def tolerating(random, _app):
    tolerations = [
        {"operator": "Exists"},
        {"key": "team", "value": random.choice("ab")},
        {"key": "team", "operator": "Exists", "effect": random.choice(EFFECTS)},
        {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
    ]
    return {"tolerations": [random.choice(tolerations)]}


def selecting(random, _app):
    return {"nodeSelector": {"tier": random.choice(["fast", "slow"])}}


def with_node_affinity(random, _app):
    requirements = [
        {"key": ZONE, "operator": random.choice(["In", "NotIn"]), "values": ["x", "y"]},
        {"key": ZONE, "operator": random.choice(["Exists", "DoesNotExist"])},
        {"key": "cores", "operator": random.choice(["Gt", "Lt"]), "values": ["5"]},
    ]
    by_name = {"key": "metadata.name", "operator": random.choice(["In", "NotIn"]), "values": ["n1"]}
    terms = [{"matchExpressions": [each]} for each in requirements] + [{"matchFields": [by_name]}]
    chosen = {"nodeSelectorTerms": random.sample(terms, random.randint(1, 2))}
    return {"affinity": {"nodeAffinity": {REQUIRED: chosen}}}


def following(random, app):
    terms = [_term(random, app) for _ in range(random.choice([1, 1, 2]))]
    return {"affinity": {"podAffinity": {REQUIRED: terms}}}


def avoiding(random, app):
    return {"affinity": {"podAntiAffinity": {REQUIRED: [_term(random, app)]}}}


def spreading(random, app, most=2):
    constraints = [
        {
            "labelSelector": _selector(random, app),
            "topologyKey": key,
            "maxSkew": random.choice([1, 1, 2]),
            "whenUnsatisfiable": "DoNotSchedule",
            "nodeAffinityPolicy": random.choice(["Honor", "Ignore"]),
            "nodeTaintsPolicy": random.choice(["Honor", "Ignore"]),
            "minDomains": random.choice([1, 1, 4]),
        }
        for key in random.sample([HOST, ZONE], random.randint(1, most))
    ]
    return {"topologySpreadConstraints": constraints}


def listening(random, _app):
    port = {"containerPort": 80, "hostPort": 80, "protocol": random.choice(["TCP", "TCP", "UDP"])}
    port["hostIP"] = random.choice(["", "127.0.0.1", "127.0.0.2"])
    return {"containers": [_container(random, "main", ports=[port])]}


def with_init_containers(random, _app):
    kinds = random.choices([{}, {"restartPolicy": "Always"}], k=2)
    return {"initContainers": [_container(random, f"i{at}", **k) for at, k in enumerate(kinds)]}


def with_a_gpu(_random, _app):
    resources = {"limits": {"example.com/gpu": "1"}}
    return {"containers": [{"name": "main", "image": "pause", "resources": resources}]}


def preferring_nodes(random, _app):
    def preference(key, value):
        expression = {"key": key, "operator": "In", "values": [value]}
        return {"weight": random.randint(1, 100), "preference": {"matchExpressions": [expression]}}

    terms = [preference(ZONE, random.choice("xyz")), preference("tier", "fast")]
    return {"affinity": {"nodeAffinity": {PREFERRED: terms}}}


def preferring_pods(random, app):
    kinds = random.sample(["podAffinity", "podAntiAffinity"], random.randint(1, 2))

    def weighted():
        return {"weight": random.randint(1, 100), "podAffinityTerm": _term(random, app)}

    return {"affinity": {kind: {PREFERRED: [weighted()]} for kind in kinds}}


def spreading_if_possible(random, app):
    soft = {"whenUnsatisfiable": "ScheduleAnyway", "minDomains": None}
    constraints = spreading(random, app)["topologySpreadConstraints"]
    return {"topologySpreadConstraints": [merged(each, soft) for each in constraints]}


OF_THE_NODE = [
    tolerating,
    selecting,
    with_node_affinity,
    listening,
    with_init_containers,
    with_a_gpu,
]
OF_THE_NEIGHBOURS = [following, avoiding, spreading]
PREFERENCES = [preferring_nodes, preferring_pods, spreading_if_possible]


def pod(random, name, *traits, app=None, about=None):
    """`about` is the app that its rules name."""
    labels = {"app": app or random.choice(APPS)}
    raw = objects.pod(name, labels=labels, containers=[_container(random, "main")])
    for trait in traits:
        raw = merged(raw, {"spec": trait(random, about or random.choice(APPS))})
    return raw


def mounting(raw, *claims):
    return merged(raw, {"spec": {"volumes": objects.pod("", *claims)["spec"]["volumes"]}})


def stateful_set(raw, replicas, *claims):
    template = {"metadata": {"labels": raw["metadata"]["labels"]}, "spec": raw["spec"]}
    spec = {"replicas": replicas, "template": template, "volumeClaimTemplates": list(claims)}
    spec["selector"] = {"matchLabels": raw["metadata"]["labels"]}
    return objects.new("StatefulSet", raw["metadata"]["name"], spec=spec)


async def populate(random, cluster, count):
    """Nodes with pools, and pods that run on them, some with volumes. Returns the nodes' names."""
    names = [f"n{number}" for number in range(count)]
    for name in names:
        await cluster.storage.add_node(name, node(random, name), HDD=random.choice([50, 100]) * GIB)
    for number in range(count + 2):
        name, home = f"old-{number}", random.choice(names)
        raw = pod(random, name, *random.choice([[], [], [avoiding], [listening]]))
        if random.random() < 0.4:
            others = [each for each in names if each != home]
            homes = [home, *random.sample(others, random.randint(0, 1))]
            await cluster.storage.add_volume(name, 8 * GIB, homes)
            raw = mounting(raw, name)
        phase = random.choice(["Running"] * 7 + ["Succeeded"])
        await cluster.api.create(
            merged(raw, {"spec": {"nodeName": home}, "status": {"phase": phase}})
        )
    return names
