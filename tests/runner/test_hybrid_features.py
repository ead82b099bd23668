"""The engine's features on models with recurrent layers. None changes a bit of an answer."""

import random
from itertools import takewhile
from operator import eq

import pytest
import torch
from transformers import AutoModel

from octavo import BeamSearchParams, SamplingParams
from octavo.runner.memory.state_storage import recurrent_layers
from tests import tiny, tiny_hybrids, tiny_media
from tests.engine.scripted_drafts import script_drafts
from tests.executor.test_layouts import layout
from tests.ops.harness import GPU_BACKENDS
from tests.runner.test_same_answer import workload
from tests.runner.test_speculation import NGRAM, run

pytestmark = pytest.mark.usefixtures("threaded_ranks")

MODELS = {
    "delta rule": ("qwen3_5_text", {}),
    "mamba": ("nemotron_h", {"hybrid_override_pattern": "M-*"}),
    "convolution": ("lfm2", {}),
    "no attention": ("nemotron_h", {"hybrid_override_pattern": "M-M"}),
    "n-grams": ("qwen4_moe_text", {}),
}
PLAIN = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_seqs": 1}
# Like Qwen's, it opens a reply's reasoning, and drops that from the history.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>\n"
    "{% endfor %}<|start|>reply\n{% if thinks %}<think>\n{% endif %}"
).replace("m.role", "m.role.replace('assistant', 'reply')")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("hybrid") for name in MODELS}
    return {
        name: (folders[name], tiny_hybrids.save(folders[name], family, **changes))
        for name, (family, changes) in MODELS.items()
    }


def common_length(first, second):
    return len(list(takewhile(bool, map(eq, first, second))))


def drafting_workload(seed):
    prompts, params = workload(seed)
    for each in params[::2]:  # Few tokens, so that drafts are often right.
        each.allowed_token_ids = [5, 6, 7]
    return prompts, params


@pytest.mark.parametrize(
    "name",
    [
        "delta rule",
        pytest.param("mamba", marks=pytest.mark.extended),
        pytest.param("convolution", marks=pytest.mark.extended),
        pytest.param("no attention", marks=pytest.mark.extended),
        pytest.param("n-grams", marks=pytest.mark.slow),
    ],
)
def test_batched_chunked_cached_preempted_and_speculated(name, models, make_llm):
    folder, seed = models[name][0], 1 + list(MODELS).index(name) % 2
    prompts, params = drafting_workload(seed)
    expected, _ = run(make_llm(folder, **PLAIN), prompts, params)
    preemptions = accepted = 0
    # Keys that wait to be pooled take pages too, for all the tokens of a step.
    pages = 44 if name == "n-grams" else 24
    for options in (
        {"max_num_batched_tokens": 13, "block_size": 32, "num_state_slots": 3},
        {"num_gpu_blocks_override": pages, "speculative_config": NGRAM},
        {"max_num_batched_tokens": 77, "pipeline_parallel_size": 3, "speculative_config": NGRAM},
    ):
        llm = make_llm(folder, **options)
        llm._engine.executor.steps_in_flight += seed % 2
        for _ in range(2):
            found, drafts = run(llm, prompts, params)
            assert found == expected, options
            accepted += drafts
        preemptions += llm._engine.stats().preemptions
    assert preemptions and accepted
    assert tiny.generate(llm, max(prompts, key=lambda p: len(str(p))))[0].num_cached_tokens >= 288


@pytest.mark.parametrize(
    ("target", "draft", "ranks"),
    [
        ("delta rule", "attention", {}),
        ("attention", "mamba", {}),
        ("no attention", "attention", {}),
        ("delta rule", "no attention", layout(2)),
    ],
)
def test_either_model_of_a_draft_and_its_target_may_be_recurrent(
    target, draft, ranks, models, tiny_llama, make_llm
):
    target, draft = (models.get(name, [tiny_llama])[0] for name in (target, draft))
    config = {"model": str(draft), "disable_by_batch_size": 1000}
    prompts, params = (each[:6] for each in drafting_workload(1))
    llm = make_llm(target, speculative_config=config, num_state_slots=9, **ranks)
    assert run(llm, prompts, params)[0] == run(make_llm(target, **ranks), prompts, params)[0]
    assert llm._engine.stats().draft_tokens


def test_a_recurrent_draft_model_drafts_from_the_accepted_tokens(models, make_llm, monkeypatch):
    """A wrong state would only make the drafts worse, so they are compared with transformers'."""
    (folder, _), (draft_folder, draft) = models["delta rule"], models["mamba"]
    config = {"model": str(draft_folder), "num_speculative_tokens": 3}
    script_drafts(monkeypatch, lambda sequence: [0] * 3 * (sequence.generated % 4 > 0))
    llm = make_llm(folder, dtype="float32", speculative_config=config, max_num_batched_tokens=9)
    proposer, rounds = llm._engine.executor.runner._proposer, []
    propose = proposer.propose

    def record(plan):
        propose(plan)
        for i, count in zip(plan.sampled, plan.drafts, strict=True):
            end = plan.starts[i] + plan.counts[i]
            rounds.append((proposer._table.tokens[plan.seq_indices[i], :end].tolist(), count))

    monkeypatch.setattr(proposer, "propose", record)
    for seed in range(2):  # The second two take over the first two's rows.
        prompts = [tiny.random_prompt(random.Random(seed + n), n) for n in (4, 21)]
        tiny.generate(llm, prompts, temperature=0, max_tokens=7)
    assert sum(count for _, count in rounds) > 20
    for tokens, count in rounds:
        best = tiny.reference_logprobs(draft, tokens).argmax(1).tolist()
        assert not count or tokens[-count:] == best[-count - 1 : -1]


@pytest.mark.parametrize("slots", [2, 5, 64])
def test_beams_match_transformers(slots, models, make_llm):
    (folder, model), prompt = models["delta rule"], tiny.random_prompt(random.Random(0), 13)
    llm = make_llm(folder, dtype="float32", num_state_slots=slots)
    (output,) = llm.beam_search([prompt], BeamSearchParams(3, 6, ignore_eos=True))
    for beam in output.sequences:
        logprobs = tiny.reference_logprobs(model, beam.tokens)
        expected = sum(logprobs[i - 1, beam.tokens[i]] for i in range(-6, 0)).item()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["delta rule", "convolution"])
def test_embeddings_match_transformers_and_hit_the_cache(name, models, make_llm):
    folder, prompt = models[name][0], tiny.random_prompt(random.Random(0), 48)
    llm = make_llm(folder, runner="pooling", dtype="float32", max_num_batched_tokens=20)
    first, again = (llm.embed(prompt, use_tqdm=False)[0] for _ in range(2))
    assert first.outputs == again.outputs and again.num_cached_tokens == 32
    hidden = AutoModel.from_pretrained(folder)(torch.tensor([prompt["prompt_token_ids"]]))[0][0, -1]
    assert torch.cosine_similarity(torch.tensor(first.outputs.embedding), hidden, 0) > 1 - 1e-5


@pytest.mark.parametrize("thinks", [False, True])
def test_chats_recompute_only_their_new_part(thinks, tmp_path, make_llm):
    tokenizer = tiny_media.byte_tokenizer("<|start|>", single="$A")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    tiny_hybrids.save(tmp_path, "lfm2", vocab_size=len(tokenizer))
    llm, rng = make_llm(tmp_path, skip_tokenizer_init=False), random.Random(0)
    params = SamplingParams(max_tokens=45, allowed_token_ids=tokenizer.encode("abc"))
    system, seen = {"role": "system", "content": "Answer in a, b and c alone. " * 4}, [[]]
    for _ in range(4):
        messages = [system]
        for _ in range(4):
            asked = "".join(rng.choices("defghijk", k=rng.randint(1, 60)))
            messages.append({"role": "user", "content": asked})
            options = {"chat_template_kwargs": {"thinks": thinks}, "use_tqdm": False}
            (output,) = llm.chat(messages, params, **options)
            prompt, answer = output.prompt_token_ids, output.outputs[0]
            old = max(common_length(prompt, tokens) for tokens in seen)
            if len(messages) == 2:  # What is old is the system prompt.
                old = min(old, prompt.index(tokenizer.eos_token_id) + 1)
            assert old - output.num_cached_tokens <= 16
            seen.append(prompt + answer.token_ids)
            reply = f"{answer.text}</think>Done." if thinks else answer.text
            messages.append({"role": "assistant", "content": reply})


def test_a_reset_forgets_the_snapshots(models, make_llm):
    llm, prompt = make_llm(models["no attention"][0]), tiny.random_prompt(random.Random(0), 40)
    assert [tiny.generate(llm, prompt)[0].num_cached_tokens for _ in range(3)] == [0, 32, 32]
    assert llm.reset_prefix_cache()
    assert tiny.generate(llm, prompt)[0].num_cached_tokens == 0


STATE = 2 * 4 * (6 * 24 * 16 + 3 * (2 * 2 * 24 + 6 * 16))  # Two layers' recurrence and convolution.
PAGE = 16 * 2 * 2 * 16 * 4


@pytest.mark.parametrize(
    ("options", "slots", "pages"),
    [
        ({"kv_cache_memory_bytes": 20 * STATE}, 10, 10 * STATE // PAGE),
        ({"kv_cache_memory_bytes": 20 * STATE, "num_state_slots": 3}, 3, 17 * STATE // PAGE),
        ({"kv_cache_memory_bytes": 2 * STATE + PAGE}, 2, 1),
        ({"kv_cache_memory_bytes": 999 * STATE, "max_num_seqs": 2}, 70, 929 * STATE // PAGE),
    ],
)
def test_states_and_pages_share_one_budget(options, slots, pages, models, make_llm):
    llm = make_llm(models["delta rule"][0], dtype="float32", **options)
    limits, layers = llm._engine.limits, recurrent_layers(llm._engine.executor.runner.model)
    assert (limits.state_slots, limits.pages) == (slots, pages)
    assert sum(layer.states[0].nbytes for layer in layers) == slots * STATE


def test_a_draft_model_and_each_stage_keep_within_the_budget(models, make_llm):
    folder, options = models["delta rule"][0], {"dtype": "float32"}
    options["kv_cache_memory_bytes"] = 30 * STATE
    limits = make_llm(folder, speculative_config={"model": str(folder)}, **options)._engine.limits
    assert (limits.state_slots, limits.max_sequences) == (5, 5)  # And two of the draft's for each.
    assert limits.pages == 15 * STATE // (2 * PAGE)
    limits = make_llm(folder, **layout(1, 3), **options)._engine.limits  # One kind on each stage.
    assert (limits.state_slots, limits.pages) == (60, 30 * STATE // PAGE)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            "delta rule",
            {"kv_cache_memory_bytes": 2 * STATE},
            rf"states \(2 of 0.02 MiB\), needs at least {2 * STATE + PAGE} bytes",
        ),
        ("delta rule", {"num_state_slots": 10**6}, "lower num_state_slots, raise kv_cache_memory"),
        ("delta rule", {"num_state_slots": 10**9, "num_gpu_blocks_override": 9}, "does not fit in"),
        ("delta rule", {"num_state_slots": 1}, "num_state_slots"),
        ("no attention", {"kv_cache_memory_bytes": 1000}, r"needs at least \d+ bytes and has 1000"),
        ("attention", {"num_state_slots": 8}, "no recurrent layer"),
    ],
)
def test_a_cache_that_cannot_fit_is_refused_with_the_numbers(
    name, options, message, models, tiny_llama, make_llm
):
    with pytest.raises(ValueError, match=message):
        make_llm(models.get(name, [tiny_llama])[0], dtype="float32", **options)


@pytest.mark.gpu
@pytest.mark.extended
def test_a_gpu_sizes_both_pools_after_its_profile_run_and_can_start_again(models, make_llm):
    (folder, model), prompt = models["delta rule"], tiny.random_prompt(random.Random(0), 17)
    options = {"speculative_config": {"model": str(folder)}, "max_num_batched_tokens": 16}
    with GPU_BACKENDS[0].selected() as gpu:
        options |= {"device": gpu.device, "kv_cache_memory_bytes": 30 * STATE, "max_num_seqs": 8}
        llm = make_llm(folder, dtype="float32", **options)
        assert (llm._engine.limits.state_slots, llm._engine.limits.max_sequences) == (5, 5)
        for _ in range(2):
            tiny.assert_matches_transformers(llm, model, prompt, 4)
            llm._engine.executor.runner.load_weights()
            llm._engine.reset()
    assert llm._engine.stats().draft_tokens


@pytest.mark.extended
def test_ranks_in_other_processes(models, make_llm, monkeypatch):
    monkeypatch.undo()  # The ranks are not threads.
    (folder, model), prompt = models["mamba"], tiny.random_prompt(random.Random(0), 40)
    llm = make_llm(folder, dtype="float32", **layout(1, 2))
    tiny.assert_matches_transformers(llm, model, prompt, 4)
    assert tiny.generate(llm, prompt)[0].num_cached_tokens == 32
