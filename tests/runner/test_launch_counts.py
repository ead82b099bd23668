"""The kernels that a GPU launches for one layer of a decode step, as docs/internals lists them."""

from unittest import mock

import pytest
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.ops.runtime.native import _C
from tests import emulator, tiny, tiny_hybrids
from tests.models import test_experts

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
SMALL = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "num_gpu_blocks_override": 8}


class TorchLaunches(TorchDispatchMode):
    """Counts torch's own ops that compute anything, such as those of the BLAS library."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and "empty" not in op.name()
        return op(*args, **kwargs or {})


def dense(model_type, **config):
    def save(folder, layers):
        sizes = tiny.LLAMA | SIZES | config | {"num_hidden_layers": layers}
        tiny.save_model(folder, transformers.AutoConfig.for_model(model_type, **sizes))

    return save


def experts(folder, layers):
    test_experts.save(
        folder, "qwen3_moe", num_hidden_layers=layers, mlp_only_layers=[], decoder_sparse_step=1
    )


def delta_net(folder, layers):
    kinds = ["linear_attention"] * (layers - 1) + ["full_attention"]
    tiny_hybrids.save(folder, "qwen3_5_text", num_hidden_layers=layers, layer_types=kinds, **SIZES)


def launches(make_llm, folder, **options):
    """Those of a step that only decodes."""
    llm, counts = make_llm(folder, dtype="bfloat16", **SMALL, **options), []
    for tokens in 1, 2:
        watch_cutlass = mock.patch.object(_C, "scaled_matmul", wraps=_C.scaled_matmul)
        with emulator.watched() as ours, TorchLaunches() as theirs, watch_cutlass as cutlass:
            tiny.generate(llm, {"prompt_token_ids": [5]}, max_tokens=tokens, ignore_eos=True)
        counts.append(len(ours) + theirs.count + cutlass.call_count)
    return counts[1] - counts[0]


FP8, INT4, INVARIANT = {"quantization": "fp8"}, {"quantization": "int4"}, {"batch_invariant": True}
CASES = {
    "qwen3": (dense("qwen3"), {}, 9),
    "qwen3 fp8": (dense("qwen3"), FP8, 10),
    "qwen3 int4": (dense("qwen3"), INT4, 9),
    "qwen3 invariant": (dense("qwen3"), INVARIANT, 9),
    "gemma3": (dense("gemma3_text"), {}, 10),
    "gemma3 fp8": (dense("gemma3_text"), FP8, 11),
    "qwen3_moe": (experts, {}, 11),
    "delta net": (delta_net, {}, 11),
    "delta net fp8": (delta_net, FP8, 12),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.extended
def test_launches_of_a_layer(make_llm, tmp_path, case):
    save, options, expected = CASES[case]
    counts = []
    with emulator.SM_90.selected():
        for layers in 2, 3:
            save(tmp_path / str(layers), layers)
            counts.append(launches(make_llm, tmp_path / str(layers), **options))
    assert counts[1] - counts[0] == expected
