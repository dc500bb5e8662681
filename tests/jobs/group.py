"""Each rank of a torchrun job checks what needs a real process group."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

import stoker
from stoker._base import host
from stoker._sampling import group

RANK, DATA = int(os.environ["RANK"]), range(50)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def epoch(loader):
    return torch.cat(list(loader)).tolist()


def shuffling(**options):
    return stoker.Loader(DATA, 2, **{"shuffle": True, "distributed": True, **options})


def assert_shared_out(loader):
    assert sorted(itertools.chain(*gathered(epoch(loader)))) == list(DATA)
    assert all(state == loader.state_dict() for state in gathered(loader.state_dict()))


def assert_drift(loader):
    dist.barrier()
    with pytest.raises(RuntimeError, match="drifted apart"):
        list(loader)
    dist.barrier()


def peeking(loader, rank, batches):
    if rank == RANK:
        list(itertools.islice(loader, batches))
    dist.barrier()
    return loader


torch.manual_seed(RANK)
early = shuffling()
dist.init_process_group("gloo")
assert_shared_out(early)
torch.manual_seed(0)
assert early.state_dict()["seed"] == stoker.Loader(DATA).state_dict()["seed"]
torch.manual_seed(RANK)

with pytest.raises(ValueError, match=r"distributed=True.*distributed=False"):
    list(stoker.Loader(DATA))
assert epoch(stoker.Loader(DATA, distributed=False)) == list(DATA)

for rank in (0, 2):
    assert_drift(loader := peeking(shuffling(), rank, 2))
    loader.set_epoch(7)
    assert_shared_out(loader)
assert_shared_out(loader)
assert_drift(shuffling(seed=RANK))
assert_drift(shuffling(shuffle=False, sampler=[RANK] * 50))
(sampler := DistributedSampler(DATA)).set_epoch(int(RANK == 1))
assert_drift(stoker.Loader(DATA, 2, sampler=sampler))

# None of these is a drift.
loader = shuffling()
for _ in range(3 * (RANK == 1)):
    next(iter(loader))
assert_shared_out(loader)
loader = peeking(shuffling(), 1, 2)
loader.set_epoch(0)
assert_shared_out(loader)
next(iter(loader))
assert_shared_out(loader)
assert sorted(itertools.chain(*gathered(epoch(peeking(shuffling(shuffle=False), 1, 3))))) == list(
    DATA
)
assert_shared_out(shuffling(shuffle=False, sampler=RandomSampler(DATA)))
for _ in range(30):
    epoch(loader)

# In aspect buckets all ranks have one size at each step, and take rank 0's seed.
shapes = [(3, 4, 8), (3, 8, 4), (3, 5, 5)]
parts = [[(torch.zeros(shapes[n % 3]), n) for n in part] for part in (range(20), range(20, 70))]
loader = stoker.Loader(
    stoker.blend(parts, [1, 1], length=40),
    stoker.AspectBuckets(2, [(2, 4), (4, 2), (3, 3)]),
    True,
    transform=stoker.ops.ResizeToBucket(),
    distributed=True,
)
found = gathered([(x.shape[2:], n[: len(n) - loader.padding].tolist()) for x, n in loader])
assert all(len({size for size, _ in step}) == 1 for step in zip(*found, strict=True))
numbers = sorted(n for steps in found for _, own in steps for n in own)
assert (numbers[:20], len(numbers), len(set(numbers))) == (list(range(20)), 40, 40)

# A sampler that each rank has to itself is keyed by rank.
assert (
    len(set(map(tuple, gathered(epoch(stoker.Loader(DATA, sampler=RandomSampler(DATA), seed=0))))))
    == 3
)

assert (
    len({str(s) for s in gathered(stoker.Loader(DATA, sampler=RandomSampler(DATA)).state_dict())})
    == 1
)


class Permuting:
    """Draws from the global generator, and shows nothing of whether it shards."""

    def __init__(self, part):
        self.part = part

    def __iter__(self):
        return iter(torch.randperm(50)[self.part].tolist())


for part in (slice(RANK, None, 3), slice(None)):
    loader = stoker.Loader(DATA, sampler=Permuting(part), seed=0)
    for _ in range(2):
        orders = gathered(epoch(loader))
        assert (len(set(map(tuple, orders))), len(set(itertools.chain(*orders)))) == (3, 50)

del os.environ["LOCAL_WORLD_SIZE"]
assert host.local_ranks() == 3

weighted = WeightedRandomSampler([1] * 50, 50)
skipping = stoker.Loader(
    DATA, sampler=weighted, transform=lambda n: 1 // (n > 9), on_error="skip", num_workers=0
)
assert len(list(skipping)) == 50

# A rank that runs a whole epoch alone waits a while for the others, and is then out of step.
patience, group._WAIT_SECONDS = group._WAIT_SECONDS, 0.1
loader = peeking(shuffling(), 0, None)
group._WAIT_SECONDS = patience
assert_drift(loader)

# One that is only late is not, nor is one that has gone on to another loader's loop.
group._WAIT_SECONDS = 0.2
first, second = shuffling(), shuffling()
for loaders in ([first], [first, second]):
    dist.barrier()
    time.sleep(0.3 * (RANK == 1))
    for number in range(3):
        for loader in loaders:
            loader.set_epoch(10 * len(loaders) + number)
        list(zip(*loaders, strict=True))
    dist.barrier()
group._WAIT_SECONDS = patience

# The fullest rank decides each size, and one cache serves them all.
readings = itertools.cycle([0.1] * (3 + RANK) + [0.9])
loader = stoker.Loader(
    DATA,
    stoker.AdaptiveBatchSize(2, memory=readings.__next__),
    True,
    distributed=True,
    cache="transformed",
)
assert_shared_out(loader)
sizes = gathered(loader.stats().batch_sizes[:-1])
assert sizes[0] == sizes[1] == sizes[2]
assert sizes[0][:4] == [2, 3, 4, 3]
assert_shared_out(loader)
stats = loader.stats()
assert (stats.cache_samples, sum(gathered(stats.cache_misses))) == (50, 50)

# A loader that only rank 0 has made gives the others the wrong seed.
if RANK == 0:
    shuffling().batch_at(0, 0)
assert_drift(shuffling())

# Ranks whose loaders differ raise, where a late one does not.
group._WAIT_SECONDS = 0.5
dist.barrier()
with pytest.raises(RuntimeError, match="different loaders"):
    list(stoker.Loader(range(60 + RANK), 2, True, distributed=True, seed=0))
dist.barrier()

print("all is well")
dist.destroy_process_group()
