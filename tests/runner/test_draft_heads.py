"""Drafts from MTP and EAGLE-3 heads.

A wrong head changes no answer and only lowers acceptance, so its own logits are what is compared.
"""

import json
import random
from collections import Counter
from copy import copy, deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, LlamaConfig

from octavo import LoRARequest, SamplingParams
from octavo.core.beam_search import BeamSearchParams
from octavo.runner.speculation.head_proposer import HeadProposer
from tests import (
    published,
    tiny,
    tiny_deepseek_v4,
    tiny_gemma4,
    tiny_heads,
    tiny_hybrids,
    tiny_media,
    tiny_vision,
)
from tests.models import test_glm5_next, test_sigmoid_experts
from tests.models.test_families import FAMILIES
from tests.models.test_hybrids import edit_config
from tests.ops.harness import GPU_BACKENDS
from tests.runner.test_speculation import run
from tests.tiny_heads import Assistant, Eagle3, Mtp
from tests.tiny_latent import INDEXER, save_deepseek

FULL = tiny_hybrids.FULL
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": [FULL]}
COPIES = "embed_tokens", "shared_head.head"
TIGHT = {"dtype": "float32", "max_num_batched_tokens": 23, "max_model_len": 96}


class Case(NamedTuple):
    folder: Any
    reference: Any
    config: dict

    def options(self, **changes):
        config = {"num_speculative_tokens": 3} | self.config | changes
        return {"model": self.folder, "speculative_config": config}


def qwen(folder, name):
    model, block = tiny_hybrids.save(folder, name), tiny_hybrids.config_of(name, **ONE_LAYER)
    reference = Mtp(folder, model, block, tiny_heads.QWEN, eps=1e-2, offset=1)
    return Case(folder, reference, {"method": "qwen3_next_mtp" if "next" in name else "mtp"})


def nemotron(folder, name):
    model = tiny_hybrids.save(folder, name, num_nextn_predict_layers=1)
    blocks = tiny_hybrids.config_of(name, hybrid_override_pattern="*E")
    return Case(folder, Mtp(folder, model, blocks, tiny_heads.NEMOTRON, 1e-2), {"method": "mtp"})


def stored_last(folder, save, name, **changes):
    """DeepSeek's kind of head, with its copies of the embedding and the output head."""
    model = save(folder, name, num_nextn_predict_layers=1, **changes)
    block = save(folder / "config", name, num_hidden_layers=1, first_k_dense_replace=0).config
    names = tiny_heads.past_the_last(model.config.num_hidden_layers)
    copies = {f"{names['blocks']}{name}.weight": model.lm_head.weight for name in COPIES}
    tiny_heads.add_tensors(folder, copies)
    return Case(folder, Mtp(folder, model, block, names, block.rms_norm_eps), {"method": "mtp"})


def glm5_next(folder):
    """The head's block has no hyper-connections, which is to have one stream and neutral gates."""
    model = test_glm5_next.save(folder, num_nextn_predict_layers=1)
    one = {"num_hidden_layers": 1, "hc_mult": 1, "hc_eps": 0.0}
    one |= {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
    names = tiny_heads.past_the_last(4, "model.language_model.")
    auto = [AutoModelForImageTextToText]
    reference = Mtp(folder, model, test_glm5_next.config_of(**one), names, 1e-2, auto=auto)
    for name, tensor in reference.blocks.state_dict().items():
        if name.endswith(("_hc.scale", "_hc.base")):
            tensor.copy_(torch.tensor([100 * name.endswith("base"), 0, 0]))
    path = folder / "model.safetensors"
    save_file({n: t for n, t in load_file(path).items() if "layers.4.hc_" not in n}, path)
    return Case(folder, reference, {"method": "mtp"})


def sparse(folder, name):
    return stored_last(folder, partial(save_deepseek, **INDEXER), name)


def qwen4(folder, name="qwen4_moe_text"):
    model = tiny_hybrids.save(folder, name, num_mtp_layers=1)
    block = tiny_hybrids.config_of(name, **ONE_LAYER, ple_layer_ids=[])
    return Case(folder, tiny_heads.Qwen4Mtp(folder, model, block), {"method": "qwen4_exp_mtp"})


def deepseek_v4(folder):
    model = tiny_deepseek_v4.save(folder, compress_rate_hca=16)
    return Case(folder, tiny_deepseek_v4.Mtp(folder, model), {"method": "mtp"})


def assistant(folder, name, **settings):
    sizes = {"vocab_size": 216, "vocab_size_per_layer_input": 216}
    reference = Assistant(
        folder / "head", tiny_gemma4.save(folder, name, **sizes), name, **settings
    )
    return Case(folder, reference, {"model": str(folder / "head")})


def eagle(folder, model, layers=None, **settings):
    settings |= {"eagle_aux_hidden_state_layer_ids": layers} if layers else {}
    return Case(folder, Eagle3(folder / "head", model, **settings), {"model": str(folder / "head")})


def family(folder, name, **changes):
    return tiny.save_model(folder, AutoConfig.for_model(name, **FAMILIES[name] | changes))


def llama(folder, layers):
    return tiny.save_model(folder, LlamaConfig(**tiny.LLAMA | {"num_hidden_layers": layers}))


EVERY_OPTION = {"norm_before_fc": True, "fc_norm": True, "norm_output": True, "embeds": True}
EVERY_OPTION |= {"hidden_size": 32, "target_hidden_size": 48, "num_hidden_layers": 2}
EVERY_OPTION |= {"speculators": True, "qwen3": True, "attention_bias": True}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 7}
CASES = {
    "qwen3_5": lambda folder: qwen(folder, "qwen3_5_text"),
    "qwen3_5_moe": lambda folder: qwen(folder, "qwen3_5_moe_text"),
    "qwen3_next": lambda folder: qwen(folder, "qwen3_next"),
    "nemotron_h": lambda folder: nemotron(folder, "nemotron_h latent"),
    "deepseek_v3": lambda folder: stored_last(folder, save_deepseek, "deepseek_v3"),
    "deepseek_v4": deepseek_v4,
    "glm4_moe": lambda folder: stored_last(folder, test_sigmoid_experts.save, "glm4_moe"),
    "glm5_next": glm5_next,
    "deepseek_v32": lambda folder: sparse(folder, "deepseek_v32"),
    "glm_moe_dsa": lambda folder: sparse(folder, "glm_moe_dsa"),
    "qwen4_moe": qwen4,
    "gemma4": lambda folder: assistant(folder, "gemma4_text small", **CLUSTERS),
    "gemma4_unified": lambda folder: assistant(folder, "gemma4_unified_text"),
    "eagle3": lambda folder: eagle(folder, llama(folder, 7), logit_scale=0.7),
    "eagle3 speculators": lambda folder: eagle(folder, llama(folder, 2), [0, 2], **EVERY_OPTION),
    "eagle3 granite hybrid": lambda folder: eagle(
        folder, tiny_hybrids.save(folder, "granitemoehybrid"), [1, 2, 3], norm_before_residual=True
    ),
    "eagle3 streams": lambda folder: eagle(
        folder, tiny_hybrids.save(folder, "qwen4_moe_text"), [0, 2, 3]
    ),
    "eagle3 gemma4": lambda folder: eagle(
        folder, tiny_gemma4.save(folder, "gemma4_text small"), [1, 3, 6], draft_vocab_size=211
    ),
}
QUICK = "qwen3_5", "gemma4", "eagle3 speculators"


def cases(*names, quick=QUICK):
    marked = [pytest.param(n, marks=() if n in quick else pytest.mark.extended) for n in names]
    return pytest.mark.parametrize("case", marked, indirect=True)


@pytest.fixture(scope="module")
def saved_case(tmp_path_factory):
    return cache(lambda name: CASES[name](tmp_path_factory.mktemp("head")))


@pytest.fixture
def case(request, saved_case):
    return saved_case(request.param)


@pytest.fixture
def drafts(monkeypatch):
    """Drafts to random depths. Gives each draft's tokens, the drafts before it, and its logits."""
    rng, made, sample = random.Random(0), [], HeadProposer._sample

    def any_depth(candidates, batch, prices):
        return {each.sequence: (each, rng.randint(1, each.most)) for each in candidates}, 2.0

    def watch(self, drafting, depth, logits):
        for (seq_index, cached, _), row in zip(drafting, logits, strict=True):
            tokens = self._table.tokens[seq_index, : cached + 1 + depth].tolist()
            made.append((tokens[: cached + 1], tokens[cached + 1 :], row.to("cpu", copy=True)))
        sample(self, drafting, depth, logits)

    monkeypatch.setattr("octavo.engine.features.drafts._worthwhile", any_depth)
    monkeypatch.setattr("octavo.engine.features.drafts.DraftCosts.most_drafts", lambda *_: 64)
    monkeypatch.setattr(HeadProposer, "_sample", watch)
    return made


@torch.no_grad()
def check(drafts, reference, most=25):
    """Compare some of the drafts, the last ones among them, and forget them."""
    assert {len(earlier) for _, earlier, _ in drafts} >= {0, 1}
    for tokens, earlier, logits in drafts[:: -max(len(drafts) // most, 1)]:
        torch.testing.assert_close(logits, reference(tokens, earlier), atol=1e-3, rtol=0)
    drafts.clear()


def workload(seed):
    """Prompts that part at the end of a page, or just after. Noise makes many a draft right."""
    rng = random.Random(seed)
    stem = tiny.random_prompt(rng, 50)["prompt_token_ids"]
    tails = (tiny.random_prompt(rng, n)["prompt_token_ids"] for n in (3, 9, 0, 1, 4))
    prompts = [{"prompt_token_ids": stem[:n] + next(tails)} for n in (50, 32, 48, 33, 16)]
    settings = [{"temperature": 0}, {"n": 2}, {"prompt_logprobs": 1}, {"top_k": 150}, {}]
    usual = {"temperature": 3, "max_tokens": 20, "logprobs": 1, "ignore_eos": True}
    return prompts, [SamplingParams(**usual | each, seed=i) for i, each in enumerate(settings)]


@cases(*CASES)
def test_chunked_cached_and_preempted(make_llm, case, drafts):
    llm, plain = make_llm(**case.options(), **TIGHT), make_llm(case.folder, **TIGHT)
    scheduler, step, steps = llm._engine.scheduler, llm._engine.step, iter(range(1, 10_000))
    llm._engine.executor.steps_in_flight = 2

    def step_and_preempt():
        if next(steps) % 13 == 0 and scheduler.running:
            scheduler.preempt(next(iter(scheduler.running)))
        return step()

    llm._engine.step = step_and_preempt
    found, accepted = run(llm, *workload(1))
    assert found == run(plain, *workload(1))[0]
    stats = llm._engine.stats()
    assert stats.preemptions and stats.draft_tokens > accepted > 10
    assert sum(stats.drafts_by_position) == stats.draft_tokens
    assert sum(stats.accepted_by_position) == accepted and len(stats.accepted_by_position) == 3
    check(drafts, case.reference)


def ask(llm, tokens, **params):
    params = {"temperature": 3, "seed": 0, "max_tokens": 8, "ignore_eos": True} | params
    return tiny.generate(llm, {"prompt_token_ids": tokens}, **params)[0]


@cases("eagle3 speculators")
def test_a_page_is_shared_only_if_the_token_after_it_is_the_same(make_llm, case, drafts):
    llm, stem = make_llm(**case.options(), **TIGHT), list(range(5, 37))
    llm.beam_search([{"prompt_token_ids": stem[:30]}], BeamSearchParams(2, 20, ignore_eos=True))
    answer = ask(llm, [*stem, 40], max_tokens=40).outputs[0].token_ids
    for tail, cached in ([40, 41], 32), ([41, 40], 16), ([], 16), ([40, *answer], 64):
        drafts.clear()
        assert ask(llm, stem + tail).num_cached_tokens == cached
        check(drafts, case.reference)


@cases("eagle3 speculators", "qwen3_5", quick=["eagle3 speculators"])
def test_offloaded_pages_bring_the_heads_entries(make_llm, case, drafts, tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.engine.offload.costs.Costs.should_load", lambda *_: True)
    for name in "_FIND_SECONDS", "_LOAD_SECONDS":  # A busy machine is no hung disk.
        monkeypatch.setattr(f"octavo.engine.offload.restorer.{name}", 600)
    prompt, tiers = list(range(5, 75)), TIGHT | {"kv_offloading_dir": str(tmp_path)}

    def loaded(**options):
        with make_llm(**options, **tiers) as llm:
            drafts.clear()
            return ask(llm, prompt).num_cached_tokens

    assert loaded(model=case.folder) == 0 and loaded(**case.options()) == 0
    assert loaded(**case.options()) == 64
    check(drafts, case.reference)
    if "model" in case.config:
        assert loaded(**case.options(quantization="int8")) == 0


@cases(
    "qwen3_next", "nemotron_h", "deepseek_v32", "qwen4_moe", "gemma4", "eagle3", quick=["gemma4"]
)
def test_on_two_ranks(make_llm, case, drafts, threaded_ranks):
    llm = make_llm(**case.options(), **TIGHT, tensor_parallel_size=2)
    assert ask(llm, list(range(5, 40)), max_tokens=12).outputs[0].num_accepted_draft_tokens
    check(drafts, case.reference, most=8)


@cases("deepseek_v3", quick=())
def test_with_experts_divided_among_replicas_of_which_one_is_idle(
    make_llm, case, drafts, threaded_ranks
):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    ask(make_llm(**case.options(), **TIGHT, **layout), list(range(5, 40)), max_tokens=12)
    check(drafts, case.reference, most=8)


@pytest.mark.extended
def test_a_quantised_head_from_another_checkpoint(make_llm, tmp_path, drafts):
    """Its block is in block FP8 and its projection in floats, as DeepSeek's are."""
    tiny_hybrids.save(headless := tmp_path / "headless", "qwen3_5_text")
    folder, reference, _ = qwen(tmp_path / "original", "qwen3_5_text")
    for name, layer in reference.blocks.named_modules():
        if isinstance(layer, torch.nn.Linear):
            stored, layer.weight.data = published.block_fp8(layer.weight.data)
            tiny_heads.add_tensors(folder, {f"mtp.{name}.{n}": t for n, t in stored.items()})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    llm = make_llm(headless, speculative_config={"method": "mtp", "model": str(folder)}, **TIGHT)
    ask(llm, list(range(5, 40)))
    check(drafts, reference, most=6)


@cases("deepseek_v3", quick=())
def test_a_model_whose_config_denies_the_head_of_its_original(make_llm, case, tmp_path, drafts):
    save_deepseek(tmp_path, "deepseek_v3", num_nextn_predict_layers=0)
    load = partial(make_llm, **case.options(model=str(case.folder)) | {"model": tmp_path}, **TIGHT)
    with pytest.raises(ValueError, match=r"hf_overrides=\{'num_nextn_predict_layers': 1\}"):
        load()
    ask(load(hf_overrides={"num_nextn_predict_layers": 1}), list(range(5, 40)))
    check(drafts, case.reference, most=6)


@cases("qwen3_next", "gemma4", "eagle3 speculators", quick=())
@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"load_format": "dummy"}], ids=str)
def test_rounded_or_dummy_weights_and_sleep(make_llm, case, drafts, options):
    llm = make_llm(**case.options(), **options, enable_sleep_mode=True)
    expected = ask(make_llm(case.folder, **options), [5, 6, 7]).outputs[0].token_ids
    for _ in range(2):
        drafts.clear()
        assert ask(llm, [5, 6, 7]).outputs[0].token_ids == expected
        assert drafts and all(logits.max().isfinite() for *_, logits in drafts)
        llm.sleep()
        llm.wake_up()


@pytest.mark.gpu
@cases("qwen3_5", "gemma4", "eagle3 speculators", quick=())
def test_on_a_gpu(make_llm, case, drafts):
    small = {"max_num_seqs": 3, "num_gpu_blocks_override": 24, "max_num_batched_tokens": 16}
    prompts = [{"prompt_token_ids": list(range(5, end))} for end in (8, 10, 11)]
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(**case.options(), **TIGHT | small, device=gpu.device)
        tiny.generate(llm, prompts, temperature=3, seed=0, max_tokens=6, ignore_eos=True)
    check(drafts, case.reference)


@pytest.mark.extended
def test_an_own_head_sees_images(make_llm, tmp_path, drafts):
    model, processor = tiny_vision.save(tmp_path, "qwen3_5")
    values = tiny_hybrids.QWEN3_5 | ONE_LAYER
    block = AutoConfig.for_model("qwen3_5_text", **values)
    llm_options = {"speculative_config": {"method": "mtp"}, "skip_tokenizer_init": False}

    class WithImage(Mtp):
        def inputs(self, tokens):
            found, ids = {}, torch.tensor([tokens])
            hook = model.model.language_model.register_forward_pre_hook(
                lambda _, __, given: found.update(given), with_kwargs=True
            )
            types = (ids == model.config.image_token_id) & (torch.arange(len(tokens)) < length)
            hidden = model.model(ids, **pixels, mm_token_type_ids=types.long()).last_hidden_state
            hook.remove()
            return found["inputs_embeds"][0], hidden[0], {"position_ids": found["position_ids"]}

    reference = WithImage(tmp_path, model, block, tiny_heads.QWEN, eps=1e-2, offset=1)
    llm = make_llm(tmp_path, **llm_options, **TIGHT | {"max_num_batched_tokens": 8})
    # The image's first token comes right after a page and a chunk.
    lead = len(processor.tokenizer.encode("<|vision_start|>"))
    text = tiny_vision.marked("x" * (16 - lead) + "<image> What is it?", processor)
    for picture in tiny_media.picture(0), tiny_media.picture(1):
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        length, image_token = inputs.input_ids.shape[1], model.config.image_token_id
        assert inputs.input_ids[0].tolist().index(image_token) == 16
        prompt, banned = tiny_media.with_images(text, picture), {image_token: -100}
        tiny.generate(llm, prompt, temperature=0, max_tokens=7, ignore_eos=True, logit_bias=banned)
        drafts[:] = [each for each in drafts if image_token not in each[1]]
        check(drafts, reference, most=6)


@pytest.mark.extended
def test_kimi_has_deepseeks_head_under_its_own_names(make_llm, tmp_path, drafts):
    config, _ = tiny_vision.FAMILIES["kimi_k25"]()
    text, block = config.text_config, deepcopy(config.text_config)
    text.num_nextn_predict_layers, block.num_hidden_layers, block.first_k_dense_replace = 1, 1, 0
    model = tiny_hybrids.save_config(tmp_path, config, AutoModelForImageTextToText)
    names = tiny_heads.past_the_last(text.num_hidden_layers, "language_model.model.")
    reference = Mtp(tmp_path, model, block, names, text.rms_norm_eps)
    llm = make_llm(tmp_path, speculative_config={"method": "mtp"}, **TIGHT)
    ask(llm, list(range(5, 40)), allowed_token_ids=list(range(100)))
    drafts[:] = [each for each in drafts if config.image_token_id not in each[1]]
    check(drafts, reference, most=6)


@cases("qwen3_5", quick=())
def test_with_an_adapter_and_new_weights(make_llm, case, drafts, tmp_path):
    """A head borrows the model's embedding and output head, but not their adapters."""
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    reference = copy(case.reference)
    reference.model = deepcopy(reference.model)
    adapted = peft.get_peft_model(reference.model, config)
    adapted.save_pretrained(tmp_path)
    llm = make_llm(**case.options(), **TIGHT, enable_lora=True)
    prompt, adapter = {"prompt_token_ids": list(range(5, 40))}, LoRARequest("a", 1, str(tmp_path))
    params = SamplingParams(temperature=3, seed=0, max_tokens=8, ignore_eos=True)
    for _ in range(2):
        llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
        check(drafts, reference, most=6)
        table = reference.model.get_input_embeddings().weight.data
        llm.load_weights([("model.embed_tokens.weight", table.mul_(0.5))])


@cases("eagle3 speculators")
def test_sampled_tokens_keep_their_distribution(make_llm, case, drafts):
    """The second and third tokens, which drafts decide, against the target's exact odds."""
    prompt, few, samples = [5, 6, 7], [11, 12, 13], 1200
    llm, model = make_llm(**case.options(), dtype="float32"), case.reference.model
    # The head knows nothing of `few`, so give it logits that put its drafts among them.
    head = llm._engine.executor.runner._proposer._head
    outside = torch.isin(torch.arange(tiny.VOCABULARY), torch.tensor(few), invert=True)
    head.logits = lambda state: state[:, :1] * torch.arange(len(outside)) - 1e9 * outside
    output = ask(llm, prompt, temperature=1, n=samples, max_tokens=4, allowed_token_ids=few)
    stats = llm._engine.stats()
    assert 0.2 < stats.accepted_drafts / stats.draft_tokens < 0.8 and stats.draft_tokens > samples

    def odds_after(before):
        return tiny.reference_logprobs(model, [*prompt, *before])[-1, few].softmax(0)

    odds = {(): 1.0}
    for _ in range(3):
        odds = {
            (*before, token): chance * each.item()
            for before, chance in odds.items()
            for token, each in zip(few, odds_after(before), strict=True)
        }
    counts = Counter(tuple(sample.token_ids[:3]) for sample in output.outputs)
    chi_square = sum((counts[run] - samples * p) ** 2 / (samples * p) for run, p in odds.items())
    assert chi_square < 54.1  # Exceeded once in a thousand times, with 26 degrees of freedom.


def test_what_cannot_work_is_refused(make_llm, saved_case, tmp_path):
    eagle, gemma = saved_case("eagle3 speculators"), saved_case("gemma4")
    tiny_hybrids.save(headless := tmp_path / "headless", "qwen3_5_text")
    tiny_gemma4.save(other := tmp_path / "other", "gemma4_text dense", vocab_size=216)
    family(windows := tmp_path / "windows", "mistral")
    make_llm().save_sharded_state(sharded := tmp_path / "sharded")

    def changed(name, tensors=None, **settings):
        (folder := tmp_path / name).mkdir()
        head = eagle.folder / "head"
        config = json.loads((head / "config.json").read_text()) | settings
        (folder / "config.json").write_text(json.dumps(config))
        weights = load_file(head / "model.safetensors") | (tensors or {})
        save_file(weights, folder / "model.safetensors")
        return {"model": str(folder)}

    llama(earlier := tmp_path / "EAGLE-Llama", 1)
    mtp = {"method": "mtp"}
    for config, options, message in [
        (mtp, {}, "the model has none"),
        (mtp, {"model": headless}, "has no mtp.pre_fc_norm_hidden.weight"),
        (mtp, {"model": headless, "pipeline_parallel_size": 2}, "pipeline"),
        (mtp, {"model": sharded, "load_format": "sharded_state"}, "sharded checkpoint holds no"),
        (mtp | {"quantization": "int8"}, {}, "quantization belongs to another"),
        (mtp | eagle.config, {}, 'a head for "method": "eagle3"'),
        ({"method": "eagle3"}, {}, "give either"),
        (eagle.config, {"model_impl": "transformers"}, "own decoder-only"),
        (eagle.config, {"model": gemma.folder}, "with 211 tokens"),
        (eagle.config, {"model": windows}, "sliding window"),
        (changed("deep", eagle_aux_hidden_state_layer_ids=[0, 3]), {}, "the model has 2"),
        (changed("one", eagle_aux_hidden_state_layer_ids=1), {}, r"Expected `array.*layer_ids"),
        (changed("nested", eagle_config={"logit_scale": "1"}), {}, "eagle_config.logit_scale"),
        ({"model": str(earlier)}, {}, "EAGLE-1 or 2"),
        (changed("flash", speculators_model_type="dflash"), {}, "dflash"),
        (changed("d2t", {"d2t": torch.full([150], 70)}), {}, "beyond the model's 211"),
        (changed("unread", fc_norm=False), {}, "fc_norm.0.weight"),
        (gemma.config, {"model": other}, "other KV heads"),
        (None, {"model": eagle.folder / "head"}, "is a draft head"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_llm(speculative_config=config, **options)
