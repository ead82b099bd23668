"""Collectives through shared memory, between threads and between processes."""

import os
import random
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import pytest
import torch
from torch.distributed import HashStore

from octavo.executor import shared_memory
from octavo.layers.base import Extent
from octavo.layers.collectives import ParallelState, SharedGroups
from octavo.runner.graphs import Recorded
from tests.executor.threads import group


def on_each(members, work, threads=lambda rank: 1):
    """`work(rank, member)` for all at once, each with a team of threads."""

    def run(rank):
        torch.get_num_threads()  # A thread's first call would undo the next.
        torch.set_num_threads(threads(rank))
        return work(rank, members[rank])

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(len(members)) as pool:
            return list(pool.map(run, range(len(members))))
    finally:
        torch.set_num_threads(before)


def random_shapes(seed):
    rng = random.Random(seed)
    return [(rng.randint(0, 9), rng.randint(1, 50)) for _ in range(20)]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_sums_are_in_rank_order_whatever_the_size_and_the_threads(ranks):
    inputs = [torch.randn(ranks, *shape) * 1e3 for shape in random_shapes(ranks)]

    def work(rank, member):
        for parts in inputs:
            total, gathered = parts[rank].clone(), torch.empty_like(parts)
            member.all_gather(gathered, total)
            member.all_reduce(total)
            yield gathered, total

    found = on_each(group((ranks, 3, 48)), lambda *a: list(work(*a)), lambda rank: 1 + rank % 3)
    for results in found:
        for parts, (gathered, total) in zip(inputs, results, strict=True):
            assert torch.equal(gathered, parts) and torch.equal(total, reduce(torch.add, parts))


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_each_rank_gets_its_own_pieces_of_any_size(ranks):
    rng = random.Random(ranks)
    rows = [[[rng.randrange(most) for _ in range(ranks)] for _ in range(ranks)] for most in (1, 9)]
    steps = [[[torch.randn(n, 13).half() for n in own] for own in each] for each in rows]

    def work(rank, member):
        parallel = ParallelState(rank, replicas=ranks, shared=SharedGroups(peers=member))
        for pieces in steps:
            coming = [each[rank] for each in pieces]
            most = max(len(piece) for each in pieces for piece in each)
            found = parallel.all_to_all(pieces[rank], list(map(len, coming)), most)
            assert torch.equal(found, torch.cat(coming))

    on_each(group((ranks, 3, 96)), work, lambda rank: 1 + rank % 3)


@pytest.mark.parametrize("rounds_so_far", [0, 2**31 - 9, -9])
@pytest.mark.parametrize("late", [0, 1])
def test_a_pair_passes_more_than_its_ring_holds_even_as_counters_wrap(rounds_so_far, late):
    memory = torch.zeros(2, 5, 32)
    memory.view(torch.int32)[:, 0, 0] = rounds_so_far
    sent = [torch.randn(shape) for shape in random_shapes(0)]
    received = list(map(torch.zeros_like, sent))

    def work(rank, member):
        time.sleep(0.02 * (rank == late))
        for x in (sent, received)[rank]:
            (member.send, member.receive)[rank](x)

    pair = [shared_memory.shared_group(memory, rank, 30) for rank in range(2)]
    on_each(pair, work, lambda rank: 2 - rank)
    assert all(map(torch.equal, sent, received))


def test_a_recorded_reduction_is_one_region_and_takes_only_live_rows():
    def work(rank, member):
        x = torch.zeros(8, 20)
        graph = Recorded(lambda _: member.all_reduce(x) or x, Extent(8, 8, 8))
        for tokens in 8, 3:
            x.fill_(rank + 1)
            graph.run(Extent(tokens, tokens, tokens))
            assert (x[:tokens] == 3).all() and (x[tokens:] == rank + 1).all()
        assert len(graph._graph.parts) == 1

    on_each(group((2, 3, 48)), work)


@pytest.mark.parametrize(("rank", "collective"), [(0, "all_reduce"), (0, "send"), (1, "receive")])
def test_a_rank_that_never_comes_is_awaited_asleep_and_not_for_ever(rank, collective):
    members = group((2, 3, 16), timeout=0.25)

    def work(_, member):
        start = time.thread_time()
        for _ in range(2):
            with pytest.raises(ValueError, match="dead or frozen"):
                getattr(member, collective)(torch.zeros(100, 16))
        return time.thread_time() - start

    assert on_each([members[rank]], work)[0] < 0.1


def test_tensors_that_do_not_fit_are_refused():
    member = group((2, 3, 16))[0]
    for wrong in torch.zeros(4, 4).T, torch.zeros(4, 4).half(), torch.zeros(4):
        with pytest.raises(ValueError, match="x "):
            member.all_reduce(wrong)
    with pytest.raises(ValueError, match="out "):
        member.all_gather(torch.zeros(2, 3, 4), torch.zeros(4, 4))


def join(shards, stages, addresses):
    store = HashStore()
    states = [ParallelState(rank, shards, stages) for rank in range(shards * stages)]
    return on_each(states, lambda _, s: shared_memory.join_shared_groups(s, addresses, store, 30))


def open_segments():
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    return [each for each in links if str(each.readlink()).startswith("/memfd:octavo-")]


def test_the_memory_is_private_has_no_name_and_goes_with_its_ranks():
    groups = join(2, 2, "aaaa")
    assert open_segments()
    for segment in open_segments():
        status = segment.stat()
        assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    del groups
    assert not open_segments() and "octavo-" not in Path("/proc/self/maps").read_text()


def test_if_one_rank_cannot_map_the_memory_none_uses_it(monkeypatch):
    accept, calls = shared_memory._accept, iter(range(3))

    def from_another_container(offer, size):
        _, descriptor, name = offer
        return accept((os.getppid(), descriptor, name) if next(calls) == 1 else offer, size)

    monkeypatch.setattr(shared_memory, "_accept", from_another_container)
    assert [each.stage for each in join(3, 1, "aaa")] == [None] * 3


FOUR_RANKS = """
import multiprocessing, torch
from octavo.core.options import ParallelOptions
from octavo.executor.rendezvous import Rendezvous
from octavo.executor.wire import Placement
from octavo.layers.base import Extent
from octavo.runner.graphs import Recorded

options = ParallelOptions(tensor_parallel_size=2, pipeline_parallel_size=2)
placements = [Placement("", f"127.0.0.{last}", "cpu") for last in (1, 1, 1, 2)]
first = Rendezvous(options, placements, 0)

def run(rank):
    own = Rendezvous(options, placements, rank) if rank else first
    parallel = own.join(first.port, torch.device("cpu"))
    shared = {name for name, group in vars(parallel.shared).items() if group}
    assert shared == [{"stage", "next"}, {"stage"}, {"previous"}, set()][rank]
    torch.manual_seed(0)
    parts = torch.randn(2, 300, 577)
    x = parts[parallel.shard].clone()
    Recorded(lambda _: parallel.all_reduce(x) or x, Extent(300, 1, 1)).run(Extent(299, 1, 1))
    assert torch.equal(x[:299], sum(parts)[:299])
    assert torch.equal(x[299], parts[parallel.shard, 299])
    torch.distributed.barrier()

fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=run, args=(rank,), daemon=True) for rank in range(4)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join(60)
    assert rank.exitcode == 0
"""


def test_processes_share_memory_within_a_machine_and_use_gloo_between():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", FOUR_RANKS], check=True, env=environment)
