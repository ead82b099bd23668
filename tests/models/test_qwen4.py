"""What is particular to Qwen4. `test_hybrids` and `test_image_families` have the rest."""

import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.layers.ngrams import NgramTable
from octavo.weights import tables
from tests import published, tiny, tiny_hybrids
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_deepseek_sparse import errors
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import (
    PROMPT,
    add_tensors,
    assert_bfloat16_strays_little,
    assert_matches,
    edit_config,
)
from tests.models.test_sigmoid_experts import BLOCKS, assert_same_with_hits_and_drafts

pytestmark = pytest.mark.usefixtures("threaded_ranks")

NAME = "qwen4_moe_text"
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
WIDE = {"hidden_size": 64, "moe_intermediate_size": 64, "ple_layer_ids": [1]}


def save(folder, original=True, **changes):
    return tiny_hybrids.save(folder, NAME, original, **changes)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


def test_selection_drops_tokens_and_changes_no_bit_with_hits_and_drafts(tmp_path, make_llm):
    model = save(tmp_path)
    dense = make_llm(tmp_path, hf_overrides={"indexer_budget": 128}, **CHUNKED)
    (output,) = tiny.generate(dense, PROMPT, prompt_logprobs=0, logprobs=0, max_tokens=1)
    errors = tiny.logprob_errors(output, model)
    assert errors[:15].max() < 1e-3 and errors[15:].max() > 0.05
    assert_same_with_hits_and_drafts(make_llm, tmp_path)


def test_other_settings_and_ngrams_that_stop_at_an_end_token(tmp_path, make_llm):
    ngrams = {"ngram_size": 4, "ple_embed_dim": 42, "ple_conv_kernel_size": 2, "ple_layer_ids": [3]}
    others = {"output_gate_type": None, "norm_topk_prob": False, "attention_bias": True}
    others |= {"hc_count": 4, "indexer_compress_ratio": 2, "tie_word_embeddings": True}
    model = save(tmp_path, eos_token_id=[5, 2], **ngrams | others)
    earlier = {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "qwen4_exp_text"}
    edit_config(tmp_path, "num_mtp_layers", "mtp_layer_types", mtp_num_hidden_layers=1, **earlier)
    unused = "model.layers.2.ple.ple_embedding.token_lookup", "mtp.fc_hidden.weight"
    add_tensors(tmp_path, *unused, "model.hyper_connection_mixer.block_inject_weight.weight")
    prompt = {"prompt_token_ids": random.Random(0).choices(range(2, 8), k=60)}
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(1, 2)), model, prompt)


@pytest.mark.extended
def test_an_fp8_cache_takes_the_scales_of_keys_and_values(tmp_path, make_llm):
    """Powers of two round nothing, so they change an answer only where numbers saturate."""
    model = save(tmp_path)
    module = f"model.layers.{model.config.layer_types.index('indexed_attention')}.self_attn"

    def usual_error(k_scale, v_scale):
        scales = {f"{module}.k_scale": k_scale, f"{module}.v_scale": v_scale}
        edit_tensors(tmp_path, lambda old: old | {n: torch.tensor(x) for n, x in scales.items()})
        return errors(make_llm(tmp_path, kv_cache_dtype="fp8", **CHUNKED), model).median()

    assert 3 * usual_error(2**-4, 2.0) < min(usual_error(2**-16, 2.0), usual_error(2**-4, 2**-16))


def fp8_rows(matrix):
    values = (matrix * 64).to(published.FP8)
    return {"weight": values}, values.float() / 64


def nvfp4_rows(matrix):
    stored, rounded = published.nvfp4(matrix)
    return {suffix: stored[suffix] for suffix in ("weight", "weight_scale")}, rounded


OTHERS = ["*attn*", "*shared_expert*", "*_proj_*", "*key_proj", "*value_proj", "lm_head"]
FORMATS = {
    "fp8": (published.block_fp8, fp8_rows, {"weight_scale": 1 / 64}, 1),
    "nvfp4": (published.nvfp4, nvfp4_rows, {"weight_scale_2": 2**-9}, 9 / 16),
}
CONFIGS = {
    "fp8": BLOCKS | {"modules_to_not_convert": ["self_attn", "linear_attn", "shared_expert"]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": OTHERS},
}


@pytest.mark.parametrize("format", ["fp8", pytest.param("nvfp4", marks=pytest.mark.extended)])
def test_quantised_tables_on_two_ranks_and_from_their_saved_state(
    format, tmp_path, make_llm, monkeypatch
):
    experts, rows, scale, element_bytes = FORMATS[format]
    rules = {r"\.experts\.\d+\.": experts, r"ngram_embedding\.shard_": rows}
    model = published.quantize(
        tmp_path, save(tmp_path, **WIDE), rules, quantization_config=CONFIGS[format]
    )
    scales = {f"{TABLE}.{suffix}": torch.tensor([value]) for suffix, value in scale.items()}
    edit_tensors(tmp_path, lambda tensors: tensors | scales)
    monkeypatch.setattr(tables, "_PIECE_ELEMENTS", 16 * 35)
    held, load = [], NgramTable.load

    def noting(layer, loader):
        load(layer, loader)
        planned = layer.weight_bytes(loader.dtype, loader.device, loader.quantization)
        held.append((planned, sum(each.nbytes for each in layer.table if torch.is_tensor(each))))

    monkeypatch.setattr(NgramTable, "load", noting)
    llm = make_llm(tmp_path, **CHUNKED, **layout(2))
    half = model.get_parameter(f"{TABLE}.weight").numel() / 2 * element_bytes
    assert held == [(half, half)] * 2
    assert_matches(llm, model, max_tokens=2)
    llm.save_sharded_state(tmp_path / "state")
    again = make_llm(tmp_path / "state", load_format="sharded_state", **CHUNKED, **layout(2))
    assert scored(again, PROMPT) == scored(llm, PROMPT)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_of_every_projection_matches_peft(tmp_path, make_llm):
    model, adapter = save_adapter(tmp_path / "adapter", save(tmp_path))
    llm = make_llm(tmp_path, enable_lora=True, **CHUNKED, **layout(2))
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)


@pytest.mark.gpu
@pytest.mark.extended
def test_bfloat16_on_a_gpu_strays_no_further_than_in_transformers(tmp_path, make_llm):
    assert_bfloat16_strays_little(make_llm, tmp_path, save(tmp_path, indexer_budget=64))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"ngram_size": 9}, {}, "ngram_size 9"),
        ({"ngram_vocab_size_base": 10**9}, {}, "tables of under 2.31 rows"),
        ({"ple_embedding_dtype": "int4"}, {}, "ple_embedding_dtype 'int4'"),
        ({}, {"attention_backend": "torch"}, "attention_backend"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, options, message, tmp_path, make_llm):
    tiny_hybrids.config_of(NAME, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path, load_format="dummy", **options)


def test_without_weights(tmp_path, make_llm):
    tiny_hybrids.config_of(NAME).save_pretrained(tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", quantization="int8", **layout(2))
    assert (
        len(tiny.generate(llm, PROMPT, max_tokens=2, ignore_eos=True)[0].outputs[0].token_ids) == 2
    )


def test_a_damaged_table_or_hash_is_refused(tmp_path, make_llm):
    save(tmp_path)
    whole, hashes = load_file(tmp_path / "model.safetensors"), TABLE.rpartition(".")[0]
    whole = {name: each.clone() for name, each in whole.items()}
    multipliers, offsets = f"{hashes}.layer_multipliers", f"{hashes}.ngram_heads_offsets"
    for change, message in [
        ({f"{TABLE}.shard_1.weight": None}, "needs 240 rows of one type, and its 1 shards have 80"),
        ({multipliers: whole[multipliers].float()}, "not torch.int64, so its values are lost"),
        ({offsets: whole[offsets] + 1}, "config.json implies [0, 53, 112, 173]"),
    ]:
        tensors = {name: each for name, each in (whole | change).items() if each is not None}
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=re.escape(message)):
            make_llm(tmp_path)
