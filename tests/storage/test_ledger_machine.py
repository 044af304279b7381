"""The ledger and the code that feeds it, under every order of events that a cluster can produce.

Each kind has its own queue of undelivered watch events, so kinds overtake each other. Two things
are assumed, as docs/holds.md states: nothing stays queued for longer than a hold lasts, and
nothing that was queued at a restart outlasts the quiet period.
"""

from collections import defaultdict, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from extender.kube.fields import Fields
from extender.pods.pod import read_pod
from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, Pool, merged
from tests.support.world import NODES, World, volume_of

CLAIM = "PersistentVolumeClaim"
TOTAL, SLOTS = 10, 3
picks = st.integers(0, 1000)


def pick(among, number):
    among = sorted(among)
    return among[number % len(among)]


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(startup_quiet="1s")
        self.undelivered = defaultdict(deque)
        self.count = 0
        self.claims = {}  # name: (GiB, replicas), for those that exist
        self.pods = {}  # name: claims, for those that wait
        self.binding = {}  # pod: node
        self.queued_writes = {}  # claim: node
        self.selected = {}  # claim: node, until it is provisioned
        self.assumed = {}  # claim: node, as kube-scheduler remembers it
        self.unbound = set()  # provisioned claims
        self.bound = set()
        self.pools = {node: Pool(TOTAL * GIB, slots=SLOTS) for node in NODES}
        self.orphans = set()  # volumes whose claim is gone
        self.reports = {node: [] for node in NODES}
        self.peers = {}  # claim: the nodes that had room by their status when it was filtered
        for node in NODES:
            self.report(node, {})
        self.catch_up()
        self.world.advance(1)

    def write(self, raw):
        raw = self.world.write(raw)
        self.undelivered[raw["kind"]].append(lambda: self.world.show(raw))

    def patch(self, kind, name, **changes):
        self.write(merged(self.world.get(kind, name), changes))

    def erase(self, kind, name):
        raw = self.world.erase(kind, name)
        self.undelivered[kind].append(lambda: self.world.hide(raw))

    def report(self, node, volumes):
        self.reports[node].append(dict(volumes))
        self.write(objects.storage_node(node, {"HDD": Pool(TOTAL * GIB, dict(volumes), SLOTS)}))

    def catch_up(self):
        for events in self.undelivered.values():
            while events:
                events.popleft()()

    def land_all_writes(self):
        while self.queued_writes:
            self.land_write(0)

    def provision_and_report_all(self):
        while self.selected:
            self.provision(0, 0)
        for node in NODES:
            self.report_usage(node)

    @initialize(mirrors=st.booleans())
    def choose_classes(self, mirrors):
        self.mirrors = mirrors

    @rule(sizes=st.lists(st.integers(2, 7), min_size=1, max_size=2), mirrored=st.booleans())
    def create_pod(self, sizes, mirrored):
        self.count += 1
        names = [f"c{self.count}-{at}" for at in range(len(sizes))]
        # The stand-in controller below has no groups, so only a lone claim is mirrored.
        replicas = 2 if self.mirrors and mirrored and len(sizes) == 1 else 1
        for name, size in zip(names, sizes, strict=True):
            self.claims[name] = (size, replicas)
            self.write(objects.claim(name, size * GIB, "mirrored" if replicas > 1 else "hdd"))
        self.pods[f"p{self.count}"] = names
        self.write(objects.pod(f"p{self.count}", *names))

    @precondition(lambda self: self.pods)
    @rule(which=picks)
    def share_claims(self, which):
        self.count += 1
        claims = self.pods[f"p{self.count}"] = self.pods[pick(self.pods, which)]
        self.write(objects.pod(f"p{self.count}", *claims))

    @precondition(lambda self: self.pods.keys() - self.binding.keys())
    @rule(
        which=picks,
        offered=st.sets(st.sampled_from(NODES), min_size=1),
        choice=picks,
        proceeds=st.sampled_from([True, True, True, False]),
    )
    def schedule(self, which, offered, choice, proceeds):
        name = pick(self.pods.keys() - self.binding.keys(), which)
        claims = self.pods[name]
        if not self.claims.keys() >= set(claims):
            return
        while not all(self.world.storage.claims.get(f"default/{claim}") for claim in claims):
            self.undelivered[CLAIM].popleft()()
        for claim in self.assumed.keys() & claims:
            offered = offered & {self.assumed[claim]}
        if not offered:
            return
        pod = read_pod(Fields(self.world.get("Pod", name)))
        passed = self.world.judge(pod=pod, nodes=sorted(offered), hold=True).passed
        if passed and proceeds:
            node = self.binding[name] = pick(passed, choice)
            for claim in set(claims) - self.assumed.keys():
                self.assumed[claim] = self.queued_writes[claim] = node
                self.peers[claim] = [
                    other
                    for other in set(NODES) - {node}
                    for pool in self.world.storage.nodes.get(other).pools.values()
                    if pool.free_bytes >= self.claims[claim][0] * GIB and pool.free_slots
                ]

    @precondition(lambda self: self.queued_writes)
    @rule(which=picks)
    def land_write(self, which):
        claim = pick(self.queued_writes, which)
        node = self.selected[claim] = self.queued_writes.pop(claim)
        self.patch(CLAIM, claim, metadata={"annotations": {SELECTED_NODE: node}})

    @precondition(lambda self: self.selected)
    @rule(which=picks, peer=picks)
    def provision(self, which, peer):
        claim = pick(self.selected, which)
        size, replicas = self.claims[claim]
        nodes = [self.selected.pop(claim)]
        if replicas > 1:
            nodes.append(pick(self.peers[claim], peer))
        for node in nodes:
            self.pools[node].volumes[volume_of(claim)] = size * GIB
        self.write(objects.local_volume(volume_of(claim), size * GIB, nodes))
        self.write(objects.persistent_volume(volume_of(claim), size * GIB))
        self.unbound.add(claim)

    @precondition(lambda self: self.unbound)
    @rule(which=picks)
    def bind_claim(self, which):
        claim = pick(self.unbound, which)
        self.unbound.remove(claim)
        self.bound.add(claim)
        self.patch(CLAIM, claim, spec={"volumeName": volume_of(claim)}, status={"phase": "Bound"})
        for pod, node in list(self.binding.items()):
            if self.bound.issuperset(self.pods[pod]):
                del self.binding[pod], self.pods[pod]
                self.patch("Pod", pod, spec={"nodeName": node})

    @rule(node=st.sampled_from(NODES))
    def report_usage(self, node):
        self.report(node, self.pools[node].volumes)

    @rule(node=st.sampled_from(NODES), which=picks)
    def report_older_usage(self, node, which):
        self.report(node, self.reports[node][which % len(self.reports[node])])

    @precondition(lambda self: self.pods)
    @rule(which=picks)
    def delete_pod(self, which):
        name = pick(self.pods, which)
        del self.pods[name]
        self.binding.pop(name, None)
        self.erase("Pod", name)

    @precondition(lambda self: self.claims)
    @rule(which=picks)
    def delete_claim(self, which):
        claim = pick(self.claims, which)
        for record in (self.claims, self.queued_writes, self.selected):
            record.pop(claim, None)
        if claim in self.unbound | self.bound:
            self.orphans.add(volume_of(claim))
        self.unbound.discard(claim)
        self.erase(CLAIM, claim)

    @precondition(lambda self: self.orphans)
    @rule(which=picks)
    def delete_volume(self, which):
        name = pick(self.orphans, which)
        self.orphans.remove(name)
        for pool in self.pools.values():
            pool.volumes.pop(name, None)
        self.erase("LocalVolume", name)

    @precondition(lambda self: any(self.undelivered.values()))
    @rule(which=picks, count=st.integers(1, 20))
    def deliver(self, which, count):
        events = self.undelivered[pick([k for k, v in self.undelivered.items() if v], which)]
        for _ in range(min(count, len(events))):
            events.popleft()()

    @rule()
    def wait_a_moment(self):
        self.land_all_writes()
        self.catch_up()
        self.world.advance(1)

    @rule()
    def wait_for_expiry(self):
        self.land_all_writes()
        if self.mirrors:
            self.provision_and_report_all()
        self.catch_up()
        self.world.advance(120)

    @rule(order=st.sampled_from([list, reversed]))
    def restart(self, order):
        self.undelivered.clear()
        self.world.restart(order)

    @invariant()
    def no_pool_is_promised_more_than_it_has(self):
        promised = {**self.queued_writes, **self.selected}
        for node, pool in self.pools.items():
            sizes = [self.claims[claim][0] * GIB for claim in promised if promised[claim] == node]
            assert sum(sizes) <= pool.free
            assert len(sizes) + len(pool.volumes) <= SLOTS

    def teardown(self):
        self.land_all_writes()
        self.provision_and_report_all()
        self.catch_up()
        self.world.advance(120)
        ledger = self.world.context.ledger
        assert not ledger.holds
        resources = ["LocalStorage_PoolHDD/bytes", "LocalStorage_PoolHDD/slots"]
        space, slots = ledger.room({"probe": dict.fromkeys(resources, 1)}, 0).values()
        at = self.world.context.index.positions(NODES)
        pools = self.pools.values()
        assert space.spare[at].tolist() == [pool.free for pool in pools]
        assert slots.spare[at].tolist() == [SLOTS - len(pool.volumes) for pool in pools]


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=60)
