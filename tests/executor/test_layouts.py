"""Every way of splitting a model gives one rank's answers."""

import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoModel, LlamaConfig

from tests import tiny
from tests.models import test_experts
from tests.models.test_families import CHUNKED, FAMILIES, scored
from tests.ops.harness import Cpu
from tests.runner.test_same_answer import alone, answers, workload
from tests.weights.test_formats import NAMES, Case

pytestmark = pytest.mark.usefixtures("threaded_ranks")

PROMPT = tiny.random_prompt(random.Random(0), 40)


def layout(shards, stages=1):
    return {"tensor_parallel_size": shards, "pipeline_parallel_size": stages}


def assert_agree(first, second):
    def logprobs(llm):
        (output,) = tiny.generate(llm, PROMPT, max_tokens=0, prompt_logprobs=0)
        return torch.tensor(
            [each.logprob for at in output.prompt_logprobs[1:] for each in at.values()]
        )

    assert (logprobs(first) - logprobs(second)).abs().max() < 2e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_every_dense_family(name, tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model(name.split()[0], **FAMILIES[name]))
    tiny.assert_matches_transformers(
        make_llm(tmp_path, **CHUNKED, **layout(2, 2)), model, PROMPT, 3
    )


@pytest.mark.parametrize("name", test_experts.FAMILIES)
@pytest.mark.parametrize("original", [True, False])
def test_every_family_with_experts(name, original, tmp_path, make_llm):
    model = test_experts.save(tmp_path, name, original)
    tiny.assert_matches_transformers(
        make_llm(tmp_path, **CHUNKED, **layout(2, 2)), model, PROMPT, 3
    )


@pytest.mark.parametrize(
    ("name", "changes", "shards", "stages"),
    [
        ("llama", {"num_key_value_heads": 3}, 3, 1),
        ("llama biases", {"num_key_value_heads": 2}, 6, 1),
        ("falcon 40b", {}, 6, 1),
        ("falcon rw", {}, 3, 2),
        ("gemma2", {"num_hidden_layers": 4, "layer_types": None}, 1, 3),
    ],
)
def test_more_ranks_than_two_and_than_kv_heads(name, changes, shards, stages, tmp_path, make_llm):
    config = AutoConfig.for_model(name.split()[0], **FAMILIES[name] | changes)
    model = tiny.save_model(tmp_path, config)
    llm = make_llm(tmp_path, **CHUNKED, **layout(shards, stages))
    tiny.assert_matches_transformers(llm, model, PROMPT, 3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.extended
def test_quantised_checkpoints_split_and_saved(name, tmp_path, make_llm):
    folder = Case(name, tmp_path).save()
    with Cpu("portable").selected():  # Other levels round inputs to 8 bits, which magnifies errors.
        split = make_llm(folder, **CHUNKED, **layout(2))
        assert_agree(split, make_llm(folder, **CHUNKED))
        split.save_sharded_state(tmp_path / "saved")
        again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED, **layout(2))
        assert scored(again, PROMPT) == scored(split, PROMPT)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_experts_quantised_at_load_split_and_saved(quantization, tmp_path, make_llm):
    sizes = {"head_dim": 32, "num_key_value_heads": 3, "moe_intermediate_size": 96}
    test_experts.save(tmp_path, "qwen2_moe", shared_expert_intermediate_size=136, **sizes)
    with Cpu("portable").selected():
        split = make_llm(tmp_path, quantization=quantization, **CHUNKED, **layout(3, 2))
        assert_agree(split, make_llm(tmp_path, quantization=quantization, **CHUNKED))
        split.save_sharded_state(tmp_path / "saved", max_size=20_000)
        again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED, **layout(3, 2))
        assert scored(again, PROMPT) == scored(split, PROMPT)
    assert len(list((tmp_path / "saved").glob("model-rank-5-*"))) > 1


def test_embeddings(tmp_path, make_llm):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 72}
    config = AutoConfig.for_model("bert", vocab_size=211, num_hidden_layers=2, **sizes)
    model = AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([PROMPT["prompt_token_ids"]])).last_hidden_state[0, 0].detach()
    (output,) = make_llm(tmp_path, dtype="float32", **layout(3, 2)).embed(PROMPT, use_tqdm=False)
    found = torch.tensor(output.outputs.embedding)
    torch.testing.assert_close(found, expected / expected.norm(), atol=1e-5, rtol=0)


def test_within_a_layout_answers_are_the_same_in_any_batch(tmp_path, make_llm):
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"num_key_value_heads": 3}))
    prompts, params = workload(1)
    plain = make_llm(tmp_path, enforce_eager=True, enable_prefix_caching=False, **layout(3, 2))
    busy = make_llm(tmp_path, max_num_batched_tokens=77, num_gpu_blocks_override=23, **layout(3, 2))
    assert answers(busy.generate(prompts, params, use_tqdm=False)) == alone(plain, prompts, params)
    assert busy._engine.stats().preemptions


def test_a_rank_holds_only_its_share(make_llm):
    def weights(runner):
        return sum(layer.weight_count for layer in runner.model.layers() if layer.names)

    wider = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 128}}
    whole = weights(make_llm(**wider)._engine.executor.runner)
    shards = list(map(weights, make_llm(**wider, **layout(2, 2))._engine.executor.runners))
    assert max(shards) < 0.26 * whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (layout(4), "the 6 attention heads. It may be 1, 2, 6 for"),
        (layout(3), "2 KV heads.* It may be 1, 2, 6 for"),
        (layout(2) | {"quantization": "int4"}, "groups of 32. It may be 1 for"),
        (layout(1, 3), "It may be 1 to 2"),
        (layout(2) | {"model_impl": "transformers"}, "tensor_parallel_size needs one of Octavo's"),
        ({"data_parallel_size": 2}, "octavo serve"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_can(make_llm, options, message):
    with pytest.raises(ValueError, match=message):
        make_llm(**options)


def test_a_pipeline_still_notices_unused_tensors(tmp_path, make_llm):
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.2\."):
        make_llm(tmp_path, hf_overrides={"num_hidden_layers": 2}, **layout(1, 2))


def test_a_sharded_checkpoint_fills_a_folder_that_cannot_be_replaced(tmp_path, make_llm):
    """As a mount point cannot."""
    (tmp_path / "lost+found").mkdir()
    llm, inode, prompt = make_llm(), tmp_path.stat().st_ino, {"prompt_token_ids": [3, 4, 5]}
    llm.save_sharded_state(tmp_path)
    assert tmp_path.stat().st_ino == inode and not list(tmp_path.glob(".*"))
    loaded = make_llm(tmp_path, load_format="sharded_state")
    ours, theirs = (tiny.generate(each, prompt, seed=0, logprobs=0) for each in (loaded, llm))
    assert ours[0].outputs == theirs[0].outputs


def test_mistakes_with_a_sharded_checkpoint(tmp_path, make_llm, monkeypatch):
    llm, saved = make_llm(**layout(2)), tmp_path / "saved"
    llm.save_sharded_state(saved)
    with pytest.raises(ValueError, match="not an empty folder"):
        llm.save_sharded_state(saved)
    with pytest.raises(ValueError, match='load_format="sharded_state"'):
        make_llm(saved, **layout(2))
    with pytest.raises(ValueError, match="saved with tensor_parallel_size=2"):
        make_llm(saved, load_format="sharded_state")
    (saved / "model-rank-1-part-0.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks model-rank-1-part-0"):
        make_llm(saved, load_format="sharded_state", **layout(2))
    (saved / "sharded_state.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        make_llm(saved, load_format="sharded_state", **layout(2))

    monkeypatch.setattr("octavo.frontend.saving._write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.save_sharded_state(tmp_path / "failed")
    assert list(tmp_path.iterdir()) == [saved]
