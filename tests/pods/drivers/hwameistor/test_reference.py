"""The array arithmetic, against the rules applied to one node at a time."""

from random import Random

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import MIB, rounded
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import World, volume_of

CLASSES = {"hdd": "HDD", "ssd": "SSD"}


def most_spare(nodes, pool_class, *promises):
    return max(
        pools.get(pool_class, Pool(0)).free
        - sum(rounded(size) for each in promises for c, size in each[name] if c == pool_class)
        for name, (pools, _) in nodes.items()
    )


def plain_verdict(pools, state, most, wanted, charged, held, likely):
    """Each of the last four lists a pool class and a size per volume."""
    if state != "Ready":
        return "refused", 0
    verdict, shares = "passes", []
    for pool_class in {each for each, _ in wanted}:
        pool = pools.get(pool_class, Pool(0, slots=0))
        mine, firm, soft, again = (
            [rounded(s) for c, s in v if c == pool_class] for v in (wanted, charged, held, likely)
        )
        free, slots = pool.free - sum(firm), pool.slots - len(pool.volumes) - len(firm)
        if sum(mine) > free or len(mine) > slots:
            return "refused", 0
        if sum(mine) > free - sum(soft) or len(mine) > slots - len(soft):
            verdict = "held"
        spare = free - sum(soft) - sum(again)
        shares.append(max(spare - sum(mine), 0) * 10**9 // max(most[pool_class], 1))
    return verdict, sum(shares) // len(shares)


@pytest.mark.parametrize("seed", range(40))
def test_filter_and_prioritize_decide_as_a_plain_loop_does(seed):
    random, world = Random(seed), World()
    nodes = {}
    for name in "abcdefgh":
        pools = {
            pool_class: Pool(random.randint(1, 60) * 4 * MIB, slots=random.randint(1, 6))
            for pool_class in random.sample(["HDD", "SSD"], random.choice([1, 2, 2]))
        }
        nodes[name] = pools, random.choice(["Ready"] * 6 + ["Maintain"])
        world.add(storage_node(name, *nodes[name]))
    charged, held, likely = ({name: [] for name in nodes} for _ in range(3))

    for turn in range(12):
        claims = {
            f"c{turn}-{n}": (random.choice(list(CLASSES)), random.randint(4 * MIB, 60 * MIB))
            for n in range(random.randint(1, 2))
        }
        world.add(*(objects.claim(name, size, kind) for name, (kind, size) in claims.items()))
        wanted = [(CLASSES[kind], size) for kind, size in claims.values()]
        offered = random.sample(list(nodes), random.randint(1, 8))
        most = {each: most_spare(nodes, each, charged, held, likely) for each in CLASSES.values()}
        plain = {
            name: plain_verdict(*nodes[name], most, wanted, charged[name], held[name], likely[name])
            for name in offered
        }
        passing = [name for name in offered if plain[name][0] == "passes"]

        result = world.judge(*claims, nodes=offered, hold=True)
        assert list(result.passed) == passing
        assert bool(result.parked) == (not passing and any(v == "held" for v, _ in plain.values()))
        if not passing:
            continue
        raw = [plain[name][1] for name in passing]
        graded = [each * 10 // max(raw) if min(raw) < max(raw) else 0 for each in raw]
        assert world.scores(*claims, nodes=passing) == graded

        stage, node = random.choice(["held", "charged", "reported"]), random.choice(passing)
        for name, volume in zip(claims, wanted, strict=True):
            if stage == "held":
                for each in passing:
                    held[each].append(volume)
                if passing[1:]:
                    likely[max(sorted(passing), key=lambda each: plain[each][1])].append(volume)
                continue
            world.select(name, node)
            if stage == "charged":
                charged[node].append(volume)
            else:
                nodes[node][0][volume[0]].put(volume_of(name), volume[1])
                world.add(storage_node(node, *nodes[node]))
