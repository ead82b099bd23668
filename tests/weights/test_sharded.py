import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from octavo import LLM, SamplingParams, ops
from octavo.ops.attention import FP8_CACHES
from octavo.weights.checkpoint import Files
from octavo.weights.sharded import Saved, ShardWriter
from tests import tiny, tiny_latent, tiny_media
from tests.models import test_sigmoid_experts as sigmoid_experts
from tests.models.test_families import FAMILIES
from tests.ops import weights
from tests.ops.harness import Cpu

MODULE, SHARD = "model.layers.0.mlp.down_proj", "model-rank-0-part-0.safetensors"
PROMPT = tiny.random_prompt(random.Random(0), 30)


@pytest.mark.parametrize(
    ("version", "ranks", "tokens", "logprob"),
    [
        (1, 1, [13, 32, 30, 30], -7.926812),
        (2, 2, [13, 32, 30, 27], -7.682475),
        (3, 2, [113, 129, 190, 217], -9.235700),
    ],
)
def test_each_format_version_gives_the_answer_that_it_gave_its_writer(
    make_llm, monkeypatch, threaded_ranks, version, ranks, tokens, logprob
):
    """Version 2's weights are rotated, and its second rank's begin in the middle of a unit.

    Version 3's are GGUF's blocks, in runs of several types, and some are cut between the ranks.
    """
    if version == 1:  # Its writer kept a bfloat16 model's keys and values in float16.
        monkeypatch.setitem(FP8_CACHES, "auto", torch.half)
    prompt = {"prompt_token_ids": [3, 14, 15, 9]}
    with Cpu("portable").selected():
        folder = Path(__file__).parent / f"fixtures/sharded-v{version}"
        options = {"tensor_parallel_size": ranks, "device": "cpu"}
        llm = make_llm(folder, load_format="sharded_state", **options)
        (output,) = tiny.generate(llm, prompt, temperature=0, max_tokens=4, logprobs=0)
    assert output.outputs[0].token_ids == tokens
    assert output.outputs[0].cumulative_logprob == pytest.approx(logprob, abs=1e-4)


@pytest.fixture(scope="module")
def saved(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for mode in "int8", "int4", "fp8":
        with LLM(tiny_llama, quantization=mode, skip_tokenizer_init=True, device="cpu") as llm:
            llm.save_sharded_state(folder / mode)
    return folder


def test_whoever_may_read_the_manifest_may_read_the_weights(saved):
    assert len({each.stat().st_mode for each in (saved / "int8").iterdir()}) == 1


@pytest.mark.parametrize(
    ("mode", "field", "change"),
    [
        *(("int8", "kind", kind) for kind in ("int8", "other", [], ...)),
        *(("int8", "first", first) for first in (3, 40, -1, "0")),
        *(("int8", field, value) for field in ("width", "group_size") for value in (64, ...)),
        *(("int4", "group_size", size) for size in (0, 16, 64)),
        *(("int4", "bits", bits) for bits in (3, 8)),
        ("fp8", "kind", "int8"),
        ("fp8", "inputs", 5),
        ("int4", "zeros", lambda _: None),
        ("int4", "zeros", lambda tensor: tensor[:5]),
        ("int4", "values", lambda tensor: tensor.float()),
        ("int8", "values", lambda tensor: tensor.flatten()),
        ("int8", "scales", lambda tensor: tensor.half()),
        ("int8", "scales", lambda tensor: tensor[:5]),
    ],
)
def test_damage_is_named(saved, tmp_path, make_llm, mode, field, change):
    for each in (saved / mode).glob("*.json"):
        (tmp_path / each.name).symlink_to(each)
    tensors = load_file(saved / mode / SHARD)
    metadata = safe_open(saved / mode / SHARD, "pt").metadata()
    if callable(change):
        tensors[f"{MODULE}:{field}"] = change(tensors[f"{MODULE}:{field}"])
    else:
        fields = json.loads(metadata[MODULE]) | {field: change}
        metadata[MODULE] = json.dumps({k: v for k, v in fields.items() if v is not ...})
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / SHARD, metadata)
    with pytest.raises(ValueError, match=f"{MODULE} in the sharded checkpoint is damaged"):
        make_llm(tmp_path, load_format="sharded_state")


def scores(llm):
    (output,) = llm.generate(PROMPT, SamplingParams(temperature=0, logprobs=2), use_tqdm=False)
    return output.outputs[0].logprobs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("llama", {"hf_overrides": {"rms_norm_eps": 0.1, "rope_theta": 50}}),
        ("llama", {"dtype": "float16"}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("gpt_neox", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
    ],
    ids=str,
)
def test_what_was_given_at_launch_is_saved(make_llm, tmp_path, family, options):
    tiny.save_model(tmp_path / "model", AutoConfig.for_model(family, **FAMILIES[family]))
    llm = make_llm(tmp_path / "model", **options)
    llm.save_sharded_state(tmp_path / "state")
    assert scores(llm) != scores(make_llm(tmp_path / "model"))
    for again in {}, options:
        loaded = make_llm(tmp_path / "state", load_format="sharded_state", **again)
        assert scores(loaded) == scores(llm)
        assert loaded.requests.limits.max_length == llm.requests.limits.max_length


@pytest.mark.parametrize(
    "family",
    [
        "glm4_moe",
        *(pytest.param(n, marks=pytest.mark.extended) for n in ("deepseek_v3", "minimax_m2")),
    ],
)
def test_it_loads_as_it_was_run_whether_or_not_the_manifest_says(make_llm, tmp_path, family):
    """When formats 1 and 2 were written, only the fallback ran these."""
    if family == "deepseek_v3":
        tiny_latent.save_deepseek(tmp_path / "model", qk_nope_head_dim=16)
    else:
        sigmoid_experts.save(tmp_path / "model", family)
    for implementation in "octavo", "transformers":
        llm = make_llm(tmp_path / "model", model_impl=implementation)
        llm.save_sharded_state(state := tmp_path / implementation)
        assert scores(make_llm(state, load_format="sharded_state")) == scores(llm)
    manifest = json.loads((state / "sharded_state.json").read_text())
    older = {
        key: manifest[key] for key in ("tensor_parallel_size", "stages", "quantization", "files")
    }
    (state / "sharded_state.json").write_text(json.dumps(older | {"format_version": 2}))
    assert scores(make_llm(state, load_format="sharded_state")) == scores(llm)


def test_it_holds_the_files_that_were_used_and_no_others(make_llm, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    for stray in "notes.txt", "train.py", "credentials.json", "vocab.txt", "kenlm.model":
        (folder / stray).write_text("{}")
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    written = tokenizer.save_pretrained(tmp_path / "words")
    options = {"tokenizer": tmp_path / "words", "override_generation_config": {"top_k": 3}}
    make_llm(folder, skip_tokenizer_init=False, **options).save_sharded_state(to := tmp_path / "to")
    expected = {Path(each).name for each in written}
    expected |= {"config.json", "generation_config.json", "sharded_state.json", SHARD}
    assert {path.name for path in to.rglob("*.*")} == expected
    loaded = make_llm(to, load_format="sharded_state", skip_tokenizer_init=False)
    assert loaded.get_tokenizer().chat_template == tokenizer.chat_template
    assert loaded.get_default_sampling_params().top_k == 3


@pytest.mark.parametrize(("room", "name"), [(100, r"config\.json"), (5000, SHARD)])
def test_a_full_disk_is_named_and_nothing_is_left(make_llm, tmp_path, room, name):
    llm = make_llm()
    message = rf"^cannot write {tmp_path}\S*{name} \([^\n]*File too large[^\n]*$"
    with pytest.raises(OSError, match=message), tiny.full_disk(room):
        llm.save_sharded_state(tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_a_weight_of_several_block_types_is_saved_as_its_runs(tmp_path):
    parts = [weights.blocks(type, 4, 512) for type in ("Q5_K", "IQ2_S")] + [torch.randn(3, 512)]
    mixed, cpu = ops.concatenate(parts).columns(100, 400), torch.device("cpu")
    writer = ShardWriter(tmp_path, 0, 1 << 20)
    writer.add(MODULE, mixed)
    writer.flush()
    metadata = safe_open(tmp_path / SHARD, "pt").metadata()

    def loaded(rows, columns, changes=None):
        files = Files("saved", [tmp_path / SHARD], "", {})
        saved = Saved(files, torch.float32, cpu, metadata=metadata | (changes or {}))
        return saved.linear(MODULE, rows, columns)

    assert torch.equal(loaded(11, 300).dequantize(), mixed.dequantize())
    for runs in "[]", "[4, 4]", "4", "[4, 5, 2]":
        with pytest.raises(ValueError, match="in the sharded checkpoint is damaged"):
            loaded(11, 300, {f"{MODULE}:runs": runs})
    with pytest.raises(ValueError, match="in the sharded checkpoint is damaged"):
        loaded(11, 256)
