"""The ledger and the code that feeds it, under every order of events that a cluster can produce.

Each kind has its own queue of undelivered watch events, so kinds overtake each other. What
docs/concepts.md names as a risk is left out: a write that is delayed for a long time, or at all
if its pod is gone by a restart, and a late volume that no pod waits for or while peers are open.
"""

import asyncio
from collections import defaultdict, deque
from random import Random

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from extender.kube.fields import Fields
from extender.pods.cluster.pod import read_pod
from extender.pods.drivers.hwameistor.claim_annotations import CHOSEN
from extender.sandbox import objects
from extender.sandbox.objects import GIB, MIB, SELECTED_NODE, merged
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import NODES, World, volume_of, with_uid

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
        self.count = self.stalls = 0
        self.expansions = {}  # claim: bytes, until they are allocated
        self.claims = {}  # name: (GiB, replicas), for those that exist
        self.pods = {}  # name: claims, for those that wait
        self.stranded = []  # pods whose claim is gone, so that they can never be scheduled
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
        self.write(storage_node(node, {"HDD": Pool(TOTAL * GIB, dict(volumes), SLOTS)}))

    def catch_up(self):
        for events in self.undelivered.values():
            while events:
                events.popleft()()

    def land_all_writes(self):
        self.stalls = 0
        while self.queued_writes:
            self.land_write(0)

    def provision_and_report_all(self):
        while self.selected:
            self.provision(0, 0)
        while self.expansions:
            self.allocate(0)
        for node in NODES:
            self.report_usage(node)

    def is_awaited(self, claim):
        return any(claim in claims for claims in self.pods.values())

    def picks_peers(self):
        """The controller may then take a node whose reservation is overdue."""
        return self.mirrors

    def homes(self, claim):
        return [node for node, pool in self.pools.items() if volume_of(claim) in pool.volumes]

    @initialize(mirrors=st.booleans(), sizes=st.lists(st.integers(2, 7), min_size=4, max_size=4))
    def begin_with_a_burst(self, mirrors, sizes):
        self.mirrors = mirrors
        for size in sizes:
            self.create_pod([size], mirrored=size % 2)
        self.catch_up()
        for size in sizes[:2]:
            self.schedule(size, set(NODES), size, proceeds=True)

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
        offered=st.just(set(NODES)) | st.sets(st.sampled_from(NODES), min_size=1),
        choice=picks,
        proceeds=st.sampled_from([True, True, True, False]),
    )
    def schedule(self, which, offered, choice, proceeds):
        name = pick(self.pods.keys() - self.binding.keys(), which)
        claims = self.pods[name]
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
                self.peers[claim] = self.possible_peers(claim, node)

    def possible_peers(self, claim, node):
        return [
            other
            for other in set(NODES) - {node}
            for pool in self.world.hwameistor.state.nodes.get(other).pools.values()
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

    @precondition(lambda self: self.selected)
    @rule(which=picks)
    def fail_provisioning(self, which):
        claim = pick(self.selected, which)
        del self.selected[claim], self.assumed[claim]
        self.patch(CLAIM, claim, metadata={"annotations": {SELECTED_NODE: None}})
        self.land_all_writes()  # kube-scheduler looks at the claims only once it has written all.
        self.binding = {p: n for p, n in self.binding.items() if claim not in self.pods[p]}
        while self.undelivered[CLAIM]:  # It retries a second later at the soonest.
            self.undelivered[CLAIM].popleft()()

    @precondition(lambda self: self.bound & self.claims.keys() - self.expansions.keys())
    @rule(which=picks, gib=st.integers(1, 3))
    def expand(self, which, gib):
        """Only into room that is free, since nobody asks the extender first."""
        claim = pick(self.bound & self.claims.keys() - self.expansions.keys(), which)
        homes, name = self.homes(claim), volume_of(claim)
        if all(self.unpromised(node) >= gib * GIB for node in homes):
            self.expansions[claim] = gib * GIB
            size = self.pools[homes[0]].volumes[name] + gib * GIB
            self.patch("LocalVolume", name, spec={"requiredCapacityBytes": size})
            while self.undelivered["LocalVolume"]:
                self.undelivered["LocalVolume"].popleft()()

    @precondition(lambda self: self.expansions)
    @rule(which=picks)
    def allocate(self, which):
        claim = pick(self.expansions, which)
        growth, name = self.expansions.pop(claim), volume_of(claim)
        for node in self.homes(claim):
            size = self.pools[node].volumes[name] = self.pools[node].volumes[name] + growth
        self.patch("LocalVolume", name, status={"allocatedCapacityBytes": size})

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
        if claim in self.expansions:
            self.allocate(sorted(self.expansions).index(claim))
        for record in (self.claims, self.queued_writes, self.selected):
            record.pop(claim, None)
        if claim in self.unbound | self.bound:
            self.orphans.add(volume_of(claim))
        self.unbound.discard(claim)
        self.erase(CLAIM, claim)
        for pod in [pod for pod, claims in self.pods.items() if claim in claims]:
            del self.pods[pod]
            self.stranded.append(pod)
            self.binding.pop(pod, None)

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
    def wait_for_a_slow_webhook(self):
        self.stalls += 1
        if self.stalls > 2 or not all(map(self.is_awaited, self.queued_writes)):
            self.land_all_writes()
        self.catch_up()
        self.world.advance(6)

    @rule(seconds=st.sampled_from([120, 3600]))
    def wait_for_the_provisioner(self, seconds):
        self.land_all_writes()
        for claim in list(self.selected):
            if not self.is_awaited(claim) or self.claims[claim][1] > 1 or self.picks_peers():
                self.provision(sorted(self.selected).index(claim), 0)
        while self.expansions:
            self.allocate(0)
        for node in NODES:
            self.report_usage(node)
        self.catch_up()
        self.world.advance(seconds)

    @rule(order=st.sampled_from([list, reversed]))
    def restart(self, order):
        self.undelivered.clear()
        self.world.restart(order)

    @rule(seed=st.integers(0, 2**32))
    def keep_busy(self, seed):
        """Left to single steps, few claims get to the end of their life."""
        random = Random(seed)
        for _ in range(12):
            one, other, node = random.randrange(1000), random.randrange(1000), random.choice(NODES)
            offered = set(NODES) if one % 3 else {node}
            idle = self.pods.keys() - self.binding.keys()
            steps = [
                (not idle, self.create_pod, [2 + one % 6], other % 2),
                (len(idle) < 2 and self.pods, self.share_claims, one),
                *[(idle, self.schedule, one, offered, other, other % 4 > 0)] * 4,
                (self.queued_writes, self.land_write, one),
                (self.selected, self.provision, one, other),
                (self.unbound, self.bind_claim, one),
                (self.selected and one % 3 == 0, self.fail_provisioning, one),
                (self.bound & self.claims.keys() - self.expansions.keys(), self.expand, one, 1),
                (self.expansions, self.allocate, one),
                (one % 4 == 0, self.restart, reversed if other % 2 else list),
                (one % 2, self.wait_for_a_slow_webhook),
                (self.pods, self.delete_pod, one),
                (len(self.claims) > 4, self.delete_claim, one),
                (self.orphans, self.delete_volume, one),
                (True, self.report_usage, node),
                *[(any(self.undelivered.values()), self.deliver, one, 1 + other % 9)] * 4,
            ]
            _, step, *arguments = random.choice([each for each in steps if each[0]])
            step(*arguments)
            self.no_pool_is_promised_more_than_it_has()
            self.nor_would_it_be_by_the_next_claim()

    def promised(self, node):
        """The sizes of the volumes that may yet be made on the node."""
        return [
            size * GIB
            for claim, chosen in {**self.queued_writes, **self.selected}.items()
            for size, replicas in [self.claims[claim]]
            if node == chosen or (replicas > 1 and node in self.peers[claim])
        ]

    def unpromised(self, node):
        growing = (size for claim, size in self.expansions.items() if node in self.homes(claim))
        return self.pools[node].free - sum(self.promised(node)) - sum(growing)

    @invariant()
    def no_pool_is_promised_more_than_it_has(self):
        for node, pool in self.pools.items():
            assert self.unpromised(node) >= 0
            assert len(self.promised(node)) + len(pool.volumes) <= SLOTS

    @invariant()
    def nor_would_it_be_by_the_next_claim(self):
        for node, pool in self.pools.items():
            slot_left = len(self.promised(node)) + len(pool.volumes) < SLOTS
            too_much = self.unpromised(node) * slot_left + 4 * MIB
            if not self.world.storage.claims.get(f"default/probe-{too_much}"):
                self.world.show(with_uid(objects.claim(f"probe-{too_much}", too_much)))
            assert not self.world.judge(f"probe-{too_much}", nodes=[node]).passed

    def teardown(self):
        self.land_all_writes()
        self.provision_and_report_all()
        while self.unbound:
            self.bind_claim(0)
        while self.pods:
            self.delete_pod(0)
        for name in self.stranded:
            self.erase("Pod", name)
        self.catch_up()
        self.world.advance(120)
        ledger = self.world.context.ledger
        assert not ledger.tentative
        resources = ["LocalStorage_PoolHDD/bytes", "LocalStorage_PoolHDD/slots"]
        space, slots = ledger.room({"probe": dict.fromkeys(resources, 1)}, 0).values()
        at = self.world.context.index.positions(NODES)
        pools = self.pools.values()
        assert space.after_tentative[at].tolist() == [pool.free for pool in pools]
        assert slots.after_tentative[at].tolist() == [SLOTS - len(pool.volumes) for pool in pools]

        while self.claims:
            self.delete_claim(0)
        while self.orphans:
            self.delete_volume(0)
        self.catch_up()
        self.world.advance(1)
        assert (self.world.service.volumes.reservations.records, ledger.reservations) == ({}, {})
        assert (list(self.world.context.assumed), len(self.world.pipeline.pending)) == ([], 0)


class ClusterWithChosenNodes(Cluster):
    """Its nodes have hostnames, so the controller keeps to the nodes that a claim admits."""

    def __init__(self):
        super().__init__()
        self.world.add(*map(objects.node, NODES))

    def picks_peers(self):
        return False

    def possible_peers(self, claim, node):
        return set(self.world.annotations(claim).get(CHOSEN, node).split(",")) - {node}

    def report(self, node, _older_volumes):
        """A peer whose status loses its room is given up: a risk that the manual names."""
        super().report(node, self.pools[node].volumes)

    @rule()
    def write_to_claims(self):
        while self.undelivered[CLAIM]:  # The informer drops events older than a write's reply.
            self.undelivered[CLAIM].popleft()()
        for claim in asyncio.run(self.world.written()):
            if self.queued_writes.pop(claim, None):  # kube-scheduler's write meets a conflict.
                del self.assumed[claim]
                self.binding = {p: n for p, n in self.binding.items() if claim not in self.pods[p]}

    @precondition(lambda self: self.pods.keys() - self.binding.keys())
    @rule(which=picks, choice=picks)
    def choose_nodes_and_schedule(self, which, choice):
        self.schedule(which, set(NODES), choice, proceeds=False)
        self.write_to_claims()
        self.schedule(which, set(NODES), choice, proceeds=True)


TestCluster, TestClusterWithChosenNodes = Cluster.TestCase, ClusterWithChosenNodes.TestCase
# Shrinking a failure takes many minutes.
TestCluster.settings = settings(max_examples=100, stateful_step_count=50, phases=[Phase.generate])
TestClusterWithChosenNodes.settings = settings(TestCluster.settings, max_examples=60)
