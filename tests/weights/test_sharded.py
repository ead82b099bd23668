import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from octavo import LLM
from tests import tiny
from tests.ops.harness import Cpu

MODULE, SHARD = "model.layers.0.mlp.down_proj", "model-rank-0-part-0.safetensors"


def test_format_version_1_gives_the_answer_that_it_gave_its_writer(make_llm):
    prompt = {"prompt_token_ids": [3, 14, 15, 9]}
    with Cpu("portable").selected():
        folder = Path(__file__).parent / "fixtures/sharded-v1"
        llm = make_llm(folder, load_format="sharded_state", device="cpu")
        (output,) = tiny.generate(llm, prompt, temperature=0, max_tokens=4, logprobs=0)
    assert output.outputs[0].token_ids == [13, 32, 30, 30]
    assert output.outputs[0].cumulative_logprob == pytest.approx(-7.926812, abs=1e-4)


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
