"""Experts divided among ranks, which are threads here, give one rank's answers."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from octavo import SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.engine import masks
from octavo.layers import expert_parallel
from octavo.layers.collectives import ParallelState
from octavo.layers.expert_parallel import Exchange, ParallelExperts
from octavo.layers.moe import Experts
from octavo.ops import reference
from octavo.runner.runner import Runner
from octavo.server.summary import summary
from octavo.weights.mapped_file import MappedFile
from tests import tiny, tiny_deepseek_v4, tiny_gemma4, tiny_hybrids, tiny_latent, tiny_media
from tests.executor import threads
from tests.frontend.inputs.test_lora import save_adapter
from tests.models import test_experts, test_glm5_next, test_gpt_oss, test_sigmoid_experts
from tests.models.test_families import CHUNKED, scored
from tests.ops.harness import EMULATED, GPU_BACKENDS, assert_close, moved
from tests.ops.moe import test_summing
from tests.runner.test_draft_heads import CASES, stored_last
from tests.runner.test_same_answer import answers, workload
from tests.tiny_latent import INDEXER
from tests.weights.test_quantized_experts import WRITTEN

pytestmark = pytest.mark.usefixtures("threaded_ranks")

PROMPTS = [tiny.random_prompt(random.Random(n), n) for n in (50, 1, 19)]
HYBRIDS = "qwen3_next", "nemotron_h", "nemotron_h latent", "granitemoehybrid", "lfm2_moe"
FAMILIES = {
    **{name: partial(test_experts.save, name=name) for name in test_experts.FAMILIES},
    **{name: partial(tiny_hybrids.save, name=name) for name in HYBRIDS},
    "qwen3_5_moe stacked": partial(tiny_hybrids.save, name="qwen3_5_moe_text", original=False),
    "gemma4": partial(tiny_gemma4.save, name="gemma4_text experts"),
    "gpt_oss": partial(test_gpt_oss.save, mxfp4=False),
    "gpt_oss mxfp4": partial(test_gpt_oss.save, mxfp4=True),
    "deepseek_v3": tiny_latent.save_deepseek,
    "glm_moe_dsa": partial(tiny_latent.save_deepseek, model_type="glm_moe_dsa", **INDEXER),
    "deepseek_v4": tiny_deepseek_v4.save,
    "glm5_next": test_glm5_next.save,
    "qwen4_moe": partial(tiny_hybrids.save, name="qwen4_moe_text"),
    **{name: partial(test_sigmoid_experts.save, name=name) for name in ("glm4_moe", "minimax_m2")},
}
extended, slow = (partial(pytest.param, marks=m) for m in (pytest.mark.extended, pytest.mark.slow))
SOONER = {"deepseek_v3": pytest.param, "gpt_oss mxfp4": pytest.param}
SOONER |= dict.fromkeys(
    ["nemotron_h latent", "qwen3_5_moe stacked", "gemma4", "deepseek_v4"], extended
)


def layout(replicas, shards=1, stages=1):
    sizes = {"tensor_parallel_size": shards, "pipeline_parallel_size": stages}
    return sizes | {"data_parallel_size": replicas, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Five experts, and a shared one with a gate: the folder, and transformers' model."""
    folder = tmp_path_factory.mktemp("qwen")
    return folder, test_experts.save(folder, "qwen2_moe")


@pytest.mark.parametrize("name", [SOONER.get(name, slow)(name) for name in FAMILIES])
def test_every_family(name, tmp_path, make_llm):
    """Three prompts leave a replica idle. Most numbers of experts here are no multiple of four."""
    model = FAMILIES[name](tmp_path)
    one, four = (make_llm(tmp_path, **CHUNKED, **each) for each in ({}, layout(4)))
    assert scored(four, PROMPTS) == scored(one, PROMPTS)
    if name not in ("nemotron_h", "granitemoehybrid"):  # Their Mamba layers do not halve.
        split = make_llm(tmp_path, **CHUNKED, **layout(2, 2))
        tiny.assert_matches_transformers(split, model, PROMPTS[0], 3)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["mixtral", "nemotron_h-fp4", "qwen3_5_moe", "qwen3_5_moe-fp4"])
def test_quantised_checkpoints(name, make_llm):
    prompts = [tiny.random_prompt(random.Random(n), n, 24) for n in (20, 3)]
    one, two = (make_llm(WRITTEN.parent / name, **each) for each in ({}, layout(2)))
    assert scored(two, prompts) == scored(one, prompts)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 77, "num_gpu_blocks_override": 50},
        slow({"enforce_eager": True, "pipeline_parallel_size": 2}),
        slow({"quantization": "int4"}),
        extended({"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        slow({"speculative_config": {"model": None, "num_speculative_tokens": 2}}),
    ],
    ids=["busy", "pipeline", "int4", "ngrams", "draft model"],
)
def test_any_workload_has_one_ranks_bits(options, qwen, make_llm, monkeypatch):
    monkeypatch.setattr(expert_parallel, "_ROUND_TOKENS", 100)
    folder, (prompts, params) = qwen[0], workload(1)
    if "model" in (drafts := options.get("speculative_config", {})):
        options = {"speculative_config": drafts | {"model": str(folder)}}
    one = make_llm(folder, quantization=options.get("quantization"))
    three = make_llm(folder, **layout(3) | options)
    found, expected = (llm.generate(prompts, params, use_tqdm=False) for llm in (three, one))
    for sample in (each for output in found for each in output.outputs):
        sample.num_accepted_draft_tokens = 0
    assert answers(found) == answers(expected)
    assert bool(three._engine.stats().draft_tokens) == bool(drafts)


@pytest.mark.parametrize("sizes", [extended((3, 1)), slow((2, 2))])
def test_a_models_own_head_drafts_within_its_replica(sizes, tmp_path, make_llm):
    options = CASES["deepseek_v3"](tmp_path).options() | CHUNKED | layout(*sizes)
    drafting, plain = make_llm(**options), make_llm(**options | {"speculative_config": None})
    assert scored(drafting, PROMPTS[:2]) == scored(plain, PROMPTS[:2])
    assert drafting._engine.stats().draft_tokens


@pytest.mark.extended
@pytest.mark.parametrize("in_flight", [1, 2])
def test_late_grammars_aborts_and_preemptions_hold_up_no_replica(
    in_flight, tmp_path, make_llm, monkeypatch
):
    tokenizer, rng = tiny_media.byte_tokenizer(), random.Random(in_flight)
    case = stored_last(
        tmp_path, tiny_latent.save_deepseek, "deepseek_v3", vocab_size=len(tokenizer)
    )
    tokenizer.save_pretrained(tmp_path)
    grammar = {"structured_outputs": StructuredOutputsParams(regex=r"(\d[a-f]-){9}")}
    kinds = [grammar, {"ignore_eos": True}, {"n": 2, "ignore_eos": True}] * 4
    params = [SamplingParams(seed=i, max_tokens=20, **each) for i, each in enumerate(kinds)]
    prompts = [tiny.random_prompt(rng, rng.randint(1, 50)) for _ in kinds]
    load = partial(make_llm, skip_tokenizer_init=False, max_model_len=80)
    expected = load(tmp_path).generate(prompts, params, use_tqdm=False)

    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0)
    llm = load(**case.options(), **layout(3), num_gpu_blocks_override=7, max_num_batched_tokens=23)
    llm._engine.executor.steps_in_flight, engine, found = in_flight, llm.llm_engine, {}

    def step():
        found.update((int(each.request_id), each) for each in engine.step() if each.finished)

    for i, request in enumerate(zip(prompts, params, strict=True)):
        engine.add_request(str(i), *request)
        for _ in range(rng.randint(1, 4)):
            step()
        if i % 4 == 3:
            engine.abort_request([str(i)])
    while engine.has_unfinished_requests():
        step()
    for i in (i for i in range(len(kinds)) if i % 4 != 3):
        pairs = zip(found[i].outputs, expected[i].outputs, strict=True)
        assert all(one.token_ids == other.token_ids for one, other in pairs)
    stats = llm._engine.stats()
    assert stats.preemptions and stats.draft_tokens == sum(stats.drafts_by_position) > 0


@pytest.mark.parametrize("sizes", [(1, 2, 1), extended((2, 2, 2))])
def test_with_shards_answers_are_the_same_in_any_batch(sizes, qwen, make_llm):
    llm = make_llm(qwen[0], **CHUNKED, **layout(*sizes))
    tiny.assert_matches_transformers(llm, qwen[1], PROMPTS[0], 3)
    test_experts.assert_same_in_any_batch(llm)


def test_a_rank_opens_no_tensor_of_another_ranks_experts(qwen, make_llm, monkeypatch):
    opened, read, start = [], MappedFile.read, Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda *a: opened.append(set()) or start(*a))
    monkeypatch.setattr(MappedFile, "read", lambda f, name: opened[-1].add(name) or read(f, name))
    llm = make_llm(qwen[0], **layout(2, 2))
    numbers = [{int(n) for n in re.findall(r"experts\.(\d+)", " ".join(each))} for each in opened]
    assert numbers == [{0}, {2}, {1}, {3, 4}]
    for runner, own in zip(llm._engine.executor.runners, numbers, strict=True):
        layers = (each for each in runner.model.layers() if isinstance(each, Experts))
        assert {len(each.packed.up[0]) for each in layers} == {len(own)}


@pytest.mark.extended
def test_of_a_stack_a_rank_touches_only_its_own_experts(tmp_path, make_llm, monkeypatch):
    test_experts.save(tmp_path, "qwen2_moe", original=False)
    stacks, touched, read, start = {}, [], MappedFile.read, Runner.__init__

    def noting(file, name):
        tensor = read(file, name)
        if ".experts." in name:
            stacks[tensor.data_ptr()] = tensor
        return tensor

    class Watch(TorchDispatchMode):
        """Notes the experts whose part of a stack reaches an op that is no view."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            for given in filter(torch.is_tensor, tree_leaves(args)):
                for first, stack in stacks.items():
                    inside = 0 <= (offset := given.data_ptr() - first) < stack.nbytes
                    if inside and not 0 <= tree_leaves(out)[0].data_ptr() - first < stack.nbytes:
                        ends = offset, offset + given.nbytes - 1
                        touched[-1].update(end * len(stack) // stack.nbytes for end in ends)
            return out

    def watched(*arguments):
        touched.append(set())
        with Watch():
            start(*arguments)

    monkeypatch.setattr(MappedFile, "read", noting)
    monkeypatch.setattr(Runner, "__init__", watched)
    make_llm(tmp_path, **layout(3))
    assert touched == [{0}, {1, 2}, {3, 4}]


def test_a_conversation_returns_to_the_replica_that_has_its_prefix(qwen, make_llm):
    llm = make_llm(qwen[0], **layout(3))
    turns = [tiny.random_prompt(random.Random(i), 70)["prompt_token_ids"] for i in range(3)]
    tiny.generate(llm, turns, max_tokens=1)
    outputs = tiny.generate(llm, [[*each, 5] for each in reversed(turns)], max_tokens=1)
    assert [each.num_cached_tokens for each in outputs] == [64] * 3
    assert llm.reset_prefix_cache()
    assert not any(each.num_cached_tokens for each in tiny.generate(llm, turns, max_tokens=1))


def test_an_idle_replica_runs_only_its_experts_and_without_work_nothing_runs(qwen, make_llm):
    llm, calls = make_llm(qwen[0], enforce_eager=True, **layout(2)), []
    for replica, runner in enumerate(llm._engine.executor.runners):
        for kind in "mixer", "mlp.experts":
            layer = runner.model.blocks[0].get_submodule(kind)
            layer.register_forward_hook(lambda *_, call=(replica, kind): calls.append(call))
    tiny.generate(llm, PROMPTS[0], max_tokens=1)
    llm._engine.step()
    assert sorted(calls) == [(0, "mixer"), (0, "mlp.experts"), (1, "mlp.experts")]


def test_replicas_that_wait_for_their_tokens_do_not_take_turns(qwen, make_llm, monkeypatch):
    """On a GPU a step is planned before the last has ended, and one with drafts cannot be."""
    drafts = {"model": str(qwen[0]), "num_speculative_tokens": 1}
    llm = make_llm(qwen[0], speculative_config=drafts, **layout(2))
    executor, engine, steps = llm._engine.executor, llm.llm_engine, []
    executor.steps_in_flight, forward = 2, executor.forward
    monkeypatch.setattr(executor, "forward", lambda *plans: steps.append(plans) or forward(*plans))
    for name, prompt in enumerate(PROMPTS[:2]):
        engine.add_request(str(name), prompt, SamplingParams(max_tokens=40, ignore_eos=True))
        for _ in range(7):
            engine.step()
    assert any(plan.drafts == [1] for plans in steps[7:] for plan in plans)
    assert all(plan.counts for plans in steps[7:] for plan in plans)


@pytest.mark.extended
def test_adapters_new_weights_and_sleep(qwen, tmp_path, make_llm):
    folder, model = qwen
    trained = type(model).from_pretrained(folder)
    for parameter in trained.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    adapter = save_adapter(tmp_path, model, target_modules=["q_proj"])[1]
    found = []
    for sizes in {}, layout(3):
        llm = make_llm(folder, enable_lora=True, enable_sleep_mode=True, **sizes)
        params = SamplingParams(seed=1, logprobs=1, max_tokens=3)
        adapted = llm.generate(PROMPTS, params, lora_request=adapter, use_tqdm=False)
        before = scored(llm, PROMPTS)
        llm.sleep(level=2)
        llm.wake_up()
        llm.load_weights(trained.named_parameters())  # These stack the experts, unlike the files.
        found.append((answers(adapted), before, scored(llm, PROMPTS)))
    assert found[0] == found[1] and found[0][1] != found[0][2]


@pytest.mark.extended
def test_any_replica_finds_what_another_left_on_disk(qwen, tmp_path, make_llm):
    prompts = [tiny.random_prompt(random.Random(i), 200) for i in range(2)]
    runs = []
    for order in prompts, prompts[::-1]:
        with make_llm(qwen[0], kv_offloading_dir=str(tmp_path), **layout(2)) as llm:
            runs.append(tiny.generate(llm, order, seed=0, logprobs=0, max_tokens=3))
    assert [each.num_cached_tokens for each in runs[1]] == [192, 192]
    assert [each.outputs for each in runs[0]] == [each.outputs for each in runs[1][::-1]]


@pytest.mark.extended
def test_a_sharded_checkpoint_keeps_its_layout(qwen, tmp_path, make_llm):
    llm, saved = make_llm(qwen[0], **layout(2, 2)), {"load_format": "sharded_state"}
    llm.save_sharded_state(tmp_path)
    assert scored(make_llm(tmp_path, **saved, **layout(2, 2)), PROMPTS) == scored(llm, PROMPTS)
    with pytest.raises(ValueError, match="enable_expert_parallel=True and data_parallel_size=2"):
        make_llm(tmp_path, tensor_parallel_size=2, **saved)


def test_what_cannot_work_is_refused(qwen, make_llm):
    with pytest.raises(ValueError, match="no experts; leave enable_expert_parallel out"):
        make_llm(**layout(2))
    for options, message in [
        (layout(3, 2), "cannot divide 5 experts among 6 ranks"),
        (layout(2) | {"model_impl": "transformers"}, "enable_expert_parallel needs one of"),
        (layout(2) | {"distributed_executor_backend": "external_launcher"}, "external_launcher"),
        (layout(2) | {"hf_overrides": {"num_hidden_layers": 1, "layer_types": None}}, "not use"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_llm(qwen[0], **options)


def test_the_log_and_the_check_of_memory_count_experts_once(tmp_path, make_llm, monkeypatch):
    sizes = {"num_experts": 8, "intermediate_size": 512}
    AutoConfig.for_model("mixtral", **test_experts.ROUTED | sizes).save_pretrained(tmp_path)
    load = partial(make_llm, tmp_path, load_format="dummy", num_gpu_blocks_override=4)
    one, four = load(), load(**layout(4))
    whole, routed = one._engine.limits.setup.weight_bytes, 2 * 8 * 3 * 48 * 512 * 2
    needed = routed + 4 * (whole - routed)
    _, device, memory, cache = summary(four.options, four._engine.limits)
    assert device.endswith("4 ranks, each block's experts divided among 4")
    assert memory.startswith(f"memory: {needed / 2**20:.2f} MiB of weights")
    assert cache.startswith("cache: 64 tokens") and cache.endswith("for each of 4 replicas")

    monkeypatch.setattr("octavo.runner.runner.free_host_memory", lambda: needed - 1)
    with pytest.raises(ValueError, match=f"need {needed / 2**20:.2f} MiB"):
        load(**layout(4))
    monkeypatch.setattr("octavo.runner.runner.free_host_memory", lambda: whole // 3 - 1)
    apart = replace(one.options.parallel, data_parallel_size=8)
    with pytest.raises(ValueError, match="the weights of") as on_one_machine:
        Runner(replace(one.options, parallel=apart), threads.CPU)
    assert "enable_expert_parallel" not in str(on_one_machine.value)
    apart = replace(apart, distributed_executor_backend="ray")
    with pytest.raises(ValueError, match="It would fit as enable_expert_parallel=True"):
        Runner(replace(one.options, parallel=apart), threads.CPU)


def test_the_check_of_memory_counts_each_replicas_head_and_cache(tmp_path, make_llm, monkeypatch):
    options = CASES["deepseek_v3"](tmp_path).options() | layout(4)
    options |= {"max_model_len": 64, "quantization": "int4"}  # So that no other cure is left.
    monkeypatch.setattr("octavo.runner.runner.free_host_memory", lambda: free)
    free = 32 << 20
    drafting = make_llm(**options)._engine.limits.setup
    assert free // 3 < drafting.page_bytes <= (free - drafting.weight_bytes) // 2

    free = drafting.weight_bytes - 1
    with pytest.raises(ValueError, match="It would fit as speculative_config=None"):
        make_llm(**options)


class TakingTurns(threads.ThreadExecutor):
    """Two replicas on the emulator, which runs one kernel at a time. Queues stand in for NCCL."""

    def __init__(self, options):
        self.steps_in_flight, self._output_rank, self.sent = 2, -1, [[], []]
        self._turn, self._queues = threading.Lock(), [SimpleQueue(), SimpleQueue()]
        self._states = [ParallelState(r, replicas=2, peers=self._peers(r)) for r in range(2)]

        self._threads = [SimpleNamespace(submit=self._in_turn(ThreadPoolExecutor(1))) for _ in "ab"]
        pairs = zip(self._threads, self._states, strict=True)
        starting = [thread.submit(Runner, options, threads.CPU, state) for thread, state in pairs]
        self.runners = [each.result() for each in starting]
        self.limits = self.runners[0].limits

    def _in_turn(self, pool):
        def run(work, *arguments):
            with self._turn:
                return work(*arguments)

        return partial(pool.submit, run)

    def _peers(self, rank):
        def send(tensors, to, _):
            self.sent[rank].append(len(tensors[0]))
            self._queues[to].put(tensors[0].clone())
            return SimpleNamespace(wait=lambda: None)

        def wait(target):
            self._turn.release()
            try:
                arrived = self._queues[rank].get(timeout=600)
            finally:
                self._turn.acquire()
            assert arrived.shape == target.shape
            target.copy_(arrived)

        return SimpleNamespace(
            send=send, recv=lambda tensors, *_: SimpleNamespace(wait=partial(wait, *tensors))
        )

    def close(self):
        pass


@pytest.mark.extended
@pytest.mark.skipif(not EMULATED, reason="a real GPU for each rank takes processes")
@pytest.mark.parametrize("eager", [False, True])
def test_on_emulated_gpus(eager, tmp_path, make_llm, monkeypatch):
    monkeypatch.setattr("octavo.frontend.client.launch.DistributedExecutor", TakingTurns)
    monkeypatch.setattr(expert_parallel, "_ROUND_TOKENS", 12)
    model = test_experts.save(tmp_path, "qwen2_moe", num_hidden_layers=1)
    small = {"max_num_seqs": 2, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 8}
    with GPU_BACKENDS[0].selected():
        llm = make_llm(tmp_path, dtype="float32", enforce_eager=eager, **small, **layout(2))
        sent = llm._engine.executor.sent = [[], []]
        prompts = [tiny.random_prompt(random.Random(n), n) for n in (11, 3)]
        scoring = {"logprobs": 3, "prompt_logprobs": 3, "max_tokens": 2, "ignore_eos": True}
        for output in tiny.generate(llm, prompts, temperature=0, **scoring):
            assert tiny.logprob_errors(output, model).max() < 2e-3
    assert (sent[0] == sent[1]) != eager  # Graphs need all replicas to pad alike.


@pytest.mark.slow
@pytest.mark.skipif(not EMULATED, reason="a real GPU for each rank takes processes")
def test_under_batch_invariant_no_replica_changes_anothers_bits(tmp_path, make_llm, monkeypatch):
    monkeypatch.setattr("octavo.frontend.client.launch.DistributedExecutor", TakingTurns)
    test_experts.save(tmp_path, "qwen2_moe", num_hidden_layers=1)
    small = {"max_num_seqs": 2, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 32}
    with GPU_BACKENDS[0].selected():
        llm = make_llm(tmp_path, batch_invariant=True, **small, **layout(2))
        assert scored(llm, PROMPTS[2:0:-1])[1] == scored(llm, PROMPTS[1])[0]


@pytest.mark.extended
@pytest.mark.parametrize("gpu", GPU_BACKENDS[:1], ids=str)
def test_on_a_gpu_the_shards_outputs_of_a_padded_step_add_up(gpu):
    pairs, x, routing, _ = test_summing.mixture(64)
    total = torch.zeros_like(x)
    with gpu.selected():
        for shard, held in enumerate([range(3), range(3, 7)]):
            experts = Experts("", len(pairs), 64, 32, "silu")
            experts.held = held
            experts.packed = test_summing.pack(pairs[held.start : held.stop], gpu.device)
            experts.num_tokens = torch.tensor([5], dtype=torch.int32, device=gpu.device)
            layer = ParallelExperts(experts, 3, Exchange(ParallelState(shard, shards=2)))
            total += layer(*moved((x, tuple(routing)), gpu.device)).cpu()
    assert_close(total[:5], reference.fused_moe(x, pairs, *routing)[:5])
