"""The scheduler's simulation over the real tiers, whose threads take turns at random.

The simulation checks every entry that a step reads, so a page that came back wrong, late or to a
place that was in use again shows at once.
"""

import random
from collections import Counter, deque

import pytest
import torch
from msgspec.structs import replace

from octavo.core.messages import ResetPrefixCache
from octavo.core.speculation import Speculation
from octavo.core.step import RotaryRegimes, StepPlan
from octavo.core.transfers import (
    STATE,
    Clear,
    Close,
    Drop,
    Entry,
    Evict,
    Keep,
    Load,
    Offloading,
    Restart,
    Tier,
)
from octavo.engine.engine import Engine
from octavo.engine.offload import restorer
from octavo.engine.offload.costs import Costs
from octavo.runner.offload import copiers, tiers
from octavo.runner.offload.folder import Folder
from tests.engine import test_scheduler
from tests.engine.simulation import SimulatedExecutor, expected_tokens
from tests.engine.test_scheduler import make_engine, request, run, simulate


class Memory:
    """A dictionary whose values lie in a tensor, each as a number."""

    def __init__(self, places, width):
        self.tensor = torch.zeros(places, 1, width, dtype=torch.int64)
        self._array, self._values = self.tensor.numpy()[:, 0], [None]

    def __getitem__(self, address):
        return self._values[self._array[address].item()]

    def __setitem__(self, address, value):
        self._array[address] = len(self._values)
        self._values.append(value)

    def __ior__(self, values):
        for address, value in values.items():
            self[address] = value
        return self

    def get(self, address, default=None):
        return self[address]


class Turns:
    """Stands in for the tiers' threads: a task runs only when the test says so."""

    def __init__(self):
        self.queues, self.stuck = {}, set()

    def __call__(self, name, device):
        queue = self.queues[name.removeprefix("octavo-kv-")] = deque()
        return type("Worker", (), {"submit": staticmethod(queue.append)})

    def run(self, rng=None):
        """Run every task, or with `rng` only some."""
        while ready := [name for name, q in self.queues.items() if q and name not in self.stuck]:
            if rng and rng.random() < 0.3:
                return
            name = rng.choice(ready) if rng else ready[0]
            self.queues["store" if name == "load" and "store" in ready else name].popleft()()


@pytest.fixture
def offloading(monkeypatch, tmp_path):
    """Gives tiers to the simulation's engines. Set `host` in bytes, and `disk` in files."""

    class Executor(SimulatedExecutor):
        host, disk, turns, made = 1 << 20, 0, Turns(), 0

        def __init__(self, limits, steps_in_flight):
            self._pages = Memory(limits.pages, limits.page_size)
            self._snapshots = Memory(limits.state_slots, 1)
            pieces = dict.fromkeys(range(len(limits.token_groups)), (self._pages.tensor,))
            copier = copiers.Copier(
                pieces | {STATE: [self._snapshots.tensor][: limits.state_slots]}
            )
            described = Offloading("", copier.entry_bytes, has_disk=bool(self.disk))
            super().__init__(replace(limits, offloading=described), steps_in_flight)
            self._cache, self._slots = self._pages, self._snapshots
            Executor.made += 1
            folder = Folder(tmp_path / str(self.made), self.disk * 4096) if self.disk else None
            self.tiers = tiers.Tiers(0, torch.device("cpu"), self.host, folder)
            self.tiers.attach(copier, "")
            self.queues = dict(self.turns.queues)

        def transfer(self, transfers, on_outcome):
            self.tiers.execute(transfers, on_outcome)
            if isinstance(transfers[-1], Clear | Close):
                turns = Turns()
                turns.queues = self.queues
                turns.run()

    monkeypatch.setattr(tiers, "Worker", Executor.turns)
    monkeypatch.setattr(copiers, "BATCH_BYTES", 100)
    monkeypatch.setattr(restorer, "_PLAN_SECONDS", 0)
    monkeypatch.setattr("octavo.engine.engine.time.sleep", lambda _: Executor.turns.run())
    monkeypatch.setattr(test_scheduler, "SimulatedExecutor", Executor)
    monkeypatch.setattr(  # The options refuse tiers without prefix caching.
        test_scheduler,
        "Engine",
        lambda executor, _, *rest, **kw: Engine(executor, True, *rest, **kw),
    )
    return Executor


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"state_slots": 4},
        *(
            pytest.param(limits, marks=pytest.mark.extended)
            for limits in (
                {"stages": 3},
                {"lora_slots": 1},
                {"cross_groups": 1, "max_source_length": 7},
                {"state_slots": 12, "stages": 2},
            )
        ),
    ],
    ids=str,
)
def test_answers_hold_whenever_entries_move_break_or_are_cleared(
    limits, offloading, monkeypatch, tmp_path
):
    rng, step, turns = random.Random(0), Engine.step, offloading.turns

    def disturbed_step(engine):
        deltas, luck = [], rng.random()
        if luck < 0.004:
            deltas = engine.drain()
            assert engine.control(ResetPrefixCache(preempt=True))
        elif luck < 0.03:
            engine._offloader._restorer.cancel()
        elif luck < 0.04 and (files := sorted(tmp_path.glob(f"{offloading.made}/*/*/*/*"))):
            file = rng.choice(files)
            file.write_bytes(bytes(file.stat().st_size))
        before = engine.executor.computed
        for _ in range(40):
            turns.run(rng)
            deltas += step(engine)
            if not engine.busy:  # A load may outlast its sequence.
                turns.run()
                return deltas + step(engine)
            if deltas or engine.executor.computed > before:
                break
        return deltas

    monkeypatch.setattr(Engine, "step", disturbed_step)
    ngrams = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    regimes, loaded = (RotaryRegimes(), RotaryRegimes(20)), Counter()
    for seed in range(12):
        setting = offloading.host, offloading.disk = [(1 << 20, 0), (400, 0), (0, 999), (200, 20)][
            seed % 4
        ]
        speculation = ngrams if seed % 3 == 0 else None
        engine = simulate(seed, True, speculation=speculation, rotary=regimes[seed > 7], **limits)
        assert engine.scheduler.cache.slot_use()[0] == 0
        assert engine.stats().offload_host_bytes <= offloading.host
        loaded[setting] += engine.stats().offload_loaded
        engine.close()
    assert loaded[1 << 20, 0] and loaded[0, 999]


PROMPTS = [random.Random(seed).choices(range(5), k=41) for seed in range(3)]


def evicting_engine():
    """An engine that has computed `PROMPTS` in turn, and has lost the first from its device."""
    engine = make_engine(pages=22)
    for name, prompt in enumerate(PROMPTS):
        run(engine, request(name, prompt))
    engine.executor.turns.run()
    return engine


def test_others_go_on_during_a_load_and_the_same_prefix_is_loaded_once(offloading):
    engine = evicting_engine()
    offloading.turns.stuck.add("load")
    for each in request("a", PROMPTS[0]), request("b", PROMPTS[0]), request("c", [1, 2], 9):
        engine.submit(each)
    deltas = [delta for _ in range(12) for delta in engine.step()]
    assert [delta.request_id for delta in deltas] == ["c"] * 9
    offloading.turns.stuck.clear()
    assert [delta.cached_tokens for delta in run(engine)] == [40, 40]
    assert engine.stats().offload_loaded <= 40


@pytest.mark.parametrize("thread", ["find", "load"])
def test_a_disk_that_hangs_is_given_up(offloading, monkeypatch, thread):
    offloading.host, offloading.disk = 0, 999
    engine, again = evicting_engine(), request("again", PROMPTS[0], 5)
    offloading.turns.stuck.add(thread)
    monkeypatch.setattr("octavo.engine.offload.link.Job.age", 1e6)
    if thread == "load":
        monkeypatch.setattr(restorer, "_FIND_SECONDS", 1e9)
    engine.submit(again)
    deltas = [delta for _ in range(3) for delta in engine.step()]
    offloading.turns.stuck.clear()
    offloading.turns.run()  # It wakes up while its pages are in other use.
    deltas += run(engine)
    assert [token for delta in deltas for token in delta.tokens] == expected_tokens(again, 0)
    assert deltas[0].cached_tokens < 40 and engine.stats().offload_loaded == 0


ENTRY = Entry(b"key", 0, place=1)


@pytest.mark.parametrize(
    ("leaving", "back"), [(Evict([ENTRY]), 7), (Drop([ENTRY]), 0), (Restart(""), 0)], ids=str
)
def test_the_disk_never_gets_what_has_overwritten_an_entry(offloading, leaving, back):
    offloading.host, offloading.disk = 0, 999
    engine = make_engine()
    executor, pages = engine.executor, engine.executor._pages.tensor
    pages[1] = 7
    executor.transfer([Keep([ENTRY]), leaving], lambda _: None)
    pages[1] = 8
    offloading.turns.run()
    executor.transfer([Load(99, [Entry(b"key", 0, place=2)], [])], lambda _: None)
    offloading.turns.run()
    assert (pages[2] == back).all()


def test_a_slow_tier_is_passed_over(offloading):
    engine = evicting_engine()
    engine._offloader._costs.loaded({Tier.HOST: 1 << 30}, 1e12)
    (delta,) = run(engine, request("again", PROMPTS[0]))
    stats = engine.stats()
    assert stats.offload_loaded == 0 and delta.cached_tokens + stats.offload_skipped == 40


def test_costs_follow_what_is_measured_and_a_slow_tier_is_tried_again():
    costs, gigabyte = Costs(page_size=16), 10**9
    assert costs.should_load(1, {Tier.DISK: gigabyte})
    costs.stepped(StepPlan(counts=[1] * 64), 100.0)  # Decoding says nothing about prompts.
    costs.stepped(StepPlan(counts=[1000]), 1.0)
    costs.loaded({Tier.HOST: gigabyte}, 0.1)
    costs.loaded({Tier.HOST: gigabyte, Tier.DISK: gigabyte}, 2.1)
    assert costs.should_load(200, {Tier.HOST: gigabyte})
    assert costs.should_load(2100, {Tier.DISK: gigabyte})
    assert costs.should_save(2000, gigabyte) and not costs.should_save(500, gigabyte)
    answers = [costs.should_load(1900, {Tier.DISK: gigabyte}) for _ in range(30)]
    assert not any(answers[:10]) and answers[-1]
