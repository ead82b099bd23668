"""The ways in which a recurrent state can go wrong silently, each judged by transformers."""

import random
from contextlib import nullcontext

import pytest
import torch

from octavo.core.messages import Abort, Request, Sampling
from octavo.runner.graphs import Captured
from octavo.runner.memory.state_storage import recurrent_layers
from tests import tiny, tiny_hybrids
from tests.emulator import EmulatedGraphs
from tests.engine.scripted_drafts import script_drafts
from tests.ops.harness import GPU_BACKENDS

DRAFTS = 3
NGRAMS = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": DRAFTS}
RECURRING = [5, 6, 7]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, tiny_hybrids.save(folder, "qwen3_5_text")


class Bench:
    """An engine that is stepped by hand. It checks every logprob that comes out."""

    def __init__(self, llm, model):
        self.engine, self._model = llm._engine, model
        self.runner = self.engine.executor.runner
        self.tokens, self.hits, self.errors, self._logprobs = {}, {}, {}, {}

    def submit(self, name, prompt, max_tokens=2, **sampling):
        self.tokens[name], self._logprobs[name] = list(prompt), []
        sampling = Sampling(logprobs=0, **sampling)
        self.engine.submit(
            Request(id=name, prompt=prompt, max_tokens=max_tokens, sampling=sampling)
        )

    def step(self, times=1):
        for delta in (delta for _ in range(times) for delta in self.engine.step()):
            self.tokens[delta.request_id] += delta.tokens
            self._logprobs[delta.request_id] += [each.logprob for each in delta.logprobs]
            self.hits.setdefault(delta.request_id, delta.cached_tokens)
            self.errors |= {delta.request_id: delta.error} if delta.error else {}

    def finish(self):
        for _ in range(300):
            if not self.engine.busy:
                break
            self.step()
        assert not self.engine.busy and not self.errors
        while self._logprobs:
            name, found = self._logprobs.popitem()
            tokens = self.tokens[name]
            expected = tiny.reference_logprobs(self._model, tokens).tolist()
            positions = range(len(tokens) - len(found), len(tokens))
            assert found == pytest.approx([expected[p - 1][tokens[p]] for p in positions], abs=1e-3)

    def run(self, name, prompt, max_tokens=2, **sampling):
        """Returns the request's prefix hit."""
        self.submit(name, prompt, max_tokens, **sampling)
        self.finish()
        assert len(self.tokens[name]) == len(prompt) + max_tokens
        return self.hits[name]

    @torch.inference_mode()
    def spoil_slots(self):
        for layer in recurrent_layers(self.runner.model):
            layer.states[0].fill_(torch.nan)


@pytest.fixture
def bench(saved, make_llm):
    def make(steps_in_flight=1, **options):
        small = {"dtype": "float32", "max_num_seqs": 4, "num_gpu_blocks_override": 64}
        llm = make_llm(saved[0], **small | {"max_num_batched_tokens": 64} | options)
        llm._engine.executor.steps_in_flight = steps_in_flight
        return Bench(llm, saved[1])

    return make


@pytest.fixture(
    params=[
        "recorded",
        "padded",
        pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.extended]),
    ]
)
def graphs(request, monkeypatch):
    """The options for a CPU's graph, a GPU's buckets on the CPU's kernels, or a GPU."""
    if request.param == "padded":
        monkeypatch.setattr(
            "octavo.runner.model_instance.Recorded", lambda *a: Captured(*a, EmulatedGraphs)
        )
    with GPU_BACKENDS[0].selected() if request.param == "gpu" else nullcontext() as gpu:
        yield {"device": gpu.device if gpu else "cpu"}


def text(seed, length):
    return tiny.random_prompt(random.Random(seed), length)["prompt_token_ids"]


def test_a_first_chunk_of_one_token_does_not_read_the_last_owner_of_its_slot(bench, graphs):
    own = bench(max_num_batched_tokens=8, **graphs)
    own.run("owner", text(0, 7))
    own.run("one token", [9])
    own.submit("long", text(1, 7))
    own.submit("gets the last row", text(2, 5))
    own.finish()


def test_a_prompt_as_long_as_a_verification_is_not_run_as_one(bench, graphs, monkeypatch):
    script_drafts(monkeypatch, lambda sequence: RECURRING if sequence.request.id == "a" else [])
    own = bench(speculative_config=NGRAMS, **graphs)
    own.submit("a", text(0, 15), 9)
    own.step(2)  # This leaves a state for each row, and the first of them as a snapshot.
    assert own.engine.stats().draft_tokens == DRAFTS
    own.engine.submit(Abort("a"))
    own.run("as long", text(1, DRAFTS + 1))
    assert own.run("next turn", own.tokens["a"]) == 16


def test_a_chunk_that_ends_inside_a_page_leaves_the_state_of_the_boundary(bench):
    own, prompts = bench(max_num_batched_tokens=27), [text(seed, 41) for seed in range(3)]
    for i, prompt in enumerate(prompts):
        own.submit(f"together {i}", prompt)
    own.finish()
    assert [own.run(f"again {i}", each[:33]) for i, each in enumerate(prompts)] == [32] * 3


@pytest.mark.parametrize("speculation", [None, NGRAMS], ids=["plain", "drafts"])
def test_a_hit_that_must_be_shortened_is_shortened_for_the_state_too(bench, speculation):
    own, prompt = bench(speculative_config=speculation), text(0, 40)
    own.run("short", prompt[:20])
    own.run("long", prompt, prompt_logprobs=0)
    assert own.run("needs its last logits", prompt[:32], 5) == 16
    assert own.run("needs a logprob", prompt[:32] + text(1, 9), prompt_logprobs=0) == 16


@pytest.mark.parametrize("right", range(DRAFTS + 1))
def test_a_step_without_drafts_starts_from_the_last_accepted_state(bench, monkeypatch, right):
    plain, prompt = bench(), text(0, 12)
    plain.run("a", prompt, 9)
    drafts = [token ^ (i >= right) for i, token in enumerate(plain.tokens["a"][13 : 13 + DRAFTS])]
    script_drafts(monkeypatch, lambda sequence: drafts if sequence.generated == 1 else [])
    own = bench(speculative_config=NGRAMS)
    own.run("a", prompt, 9)
    assert own.engine.stats().accepted_drafts == right
    assert own.run("next turn", own.tokens["a"]) == 16


def test_padding_advances_no_state(bench, graphs):
    own = bench(**graphs)
    for i, length in enumerate([3, 1, 2]):  # Six rows in a bucket of eight, then three in four.
        own.submit(str(i), text(i, length), 4 - i)
    own.finish()


def test_a_snapshot_is_not_published_before_its_step_has_succeeded(bench):
    own, prompt = bench(steps_in_flight=2), text(0, 40)
    own.run("pages", prompt + text(1, 9))  # So that a hit at 32 lacks only its snapshot.
    own.submit("aborted", prompt)
    own.step()
    own.engine.submit(Abort("aborted"))
    own.spoil_slots()  # As if the step had never run.
    own.finish()
    assert own.run("retry", prompt) == 0


def test_a_slot_may_hold_nan_when_it_is_handed_out(bench, graphs):
    own = bench(speculative_config=NGRAMS, **graphs)
    own.spoil_slots()
    own.run("first", RECURRING * 6, 4, allowed_tokens=RECURRING)
    assert own.run("second", RECURRING * 6) == 16


def test_each_sequence_keeps_its_own_accepted_state_while_the_batch_changes(bench, monkeypatch):
    def submit_all(to):
        for i in range(8):
            to.submit(str(i), text(i, 5 + i), 6 + 5 * i % 17)
        to.finish()

    def partly_right(sequence):
        coming = plain.tokens[sequence.request.id][len(sequence.tokens) :][:DRAFTS]
        right = rng.randint(0, DRAFTS)
        return [token ^ (i >= right) for i, token in enumerate(coming)]

    plain, rng = bench(), random.Random(0)
    submit_all(plain)
    script_drafts(monkeypatch, partly_right)
    own = bench(steps_in_flight=2, speculative_config=NGRAMS, num_state_slots=18)
    submit_all(own)
    stats = own.engine.stats()
    assert own.tokens == plain.tokens and stats.draft_tokens > stats.accepted_drafts > 20


def test_a_step_in_flight_writes_no_slot_that_has_become_a_snapshot(bench):
    own, prompt = bench(steps_in_flight=2), text(0, 14)
    own.run("whole", prompt, 3, temperature=1.0)
    stop = own.tokens["whole"][-1]
    own.engine.reset()
    # It stops on the token after a page boundary, when its next step has been started.
    own.submit("stops", prompt, 9, temperature=1.0, stop_tokens=frozenset([stop]))
    own.finish()
    assert own.tokens["stops"] == own.tokens["whole"]
    assert own.run("next turn", own.tokens["stops"] + text(1, 3)) == 16


def test_a_slot_that_a_step_reads_is_not_written_by_another_of_its_sequences(bench):
    own, stem = bench(num_state_slots=3), text(0, 16)
    own.run("stem", [*stem, 9])
    own.submit("reads the snapshot", stem + text(1, 3))
    own.submit("has no slot for one", text(2, 20))
    own.step()
    plan = own.runner._plan  # Whether the numbers would show it depends on the threads' timing.
    assert plan.state_sources[0] not in [-1, *plan.state_targets[1::2]] and len(plan.counts) == 2
    own.finish()


def test_a_graph_writes_the_snapshots_of_the_step_that_it_replays(bench, graphs):
    own = bench(**graphs)
    own.run("captures", text(0, 13), 3)
    own.spoil_slots()
    own.run("crosses a boundary", text(1, 13), 6)
    assert own.run("next turn", own.tokens["crosses a boundary"]) == 16


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_request_that_fills_both_pools_ends(bench, steps_in_flight):
    smallest = {"num_gpu_blocks_override": 6, "num_state_slots": 2}
    own = bench(steps_in_flight, max_num_batched_tokens=16, speculative_config=NGRAMS, **smallest)
    for name in "abc":
        own.submit(name, text(name == "c", 90), 7, allowed_tokens=RECURRING)
    own.finish()
    assert not own.engine.scheduler.preemptions


def test_a_token_that_arrives_after_a_preemption_is_dropped(bench):
    own = bench(steps_in_flight=2)
    own.submit("a", text(0, 14), 12)
    for _ in range(3):
        own.step(3)
        own.engine.scheduler.preempt(*own.engine.scheduler.running)
    own.finish()
    assert len(own.tokens["a"]) == 14 + 12
