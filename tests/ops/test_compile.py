"""Every op is known to torch's dispatcher, passes `opcheck`, and compiles as one graph."""

import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from octavo import _C, ops
from octavo.ops.checks.compare import Trial, disagreement
from octavo.ops.checks.hopper import HOPPER_TRIALS
from octavo.ops.checks.trials import GPU_TRIALS, TRIALS, Inputs
from octavo.ops.runtime import native, registry
from tests import emulator


def caches(make):
    pair = ops.allocate_kv_cache(3, 2, 16, 16, make.dtype)
    return [cache.copy_(make.normal(*cache.shape)) for cache in pair]


def codes(make):
    return (make.floats(16, 32) * 9).to(torch.int8)


def buffers(*shapes):
    return [torch.zeros(shape, dtype=torch.int32) for shape in shapes]


IN_VLLM_ORDER = {
    "rms_norm": lambda m: (m.rows(3), m.rows(3), m.floats(256), 1e-5),
    "fused_add_rms_norm": lambda m: (m.rows(3), m.rows(3), m.floats(256), 1e-5),
    "silu_and_mul": lambda m: (m.rows(3, 8), m.rows(3, 16)),
    "gelu_and_mul": lambda m: (m.rows(3, 8), m.rows(3, 16)),
    "gelu_tanh_and_mul": lambda m: (m.rows(3, 8), m.rows(3, 16)),
    "rotary_embedding": lambda m: (m.tensor([2, 0]), m.rows(2), m.rows(2), 32, m.rows(4, 32), True),
    "scaled_fp8_quant": lambda m: (m.rows(3), None, 4, None, True),
    "scaled_int8_quant": lambda m: (m.rows(3),),
    "cutlass_scaled_mm": lambda m: (codes(m), codes(m).T, m.floats(1), m.floats(16), torch.half),
    "topk_softmax": lambda m: (m.rows(3, 2), *buffers((3, 2), (3, 2)), m.rows(3, 8)),
    "moe_align_block_size": lambda m: (m.tensor([[2, 0], [1, 2]]), 3, 4, *buffers(13, 4, 1)),
    "reshape_and_cache": lambda m: (*(m.floats(1, 2, 16) for _ in "kv"), *caches(m), m.tensor([7])),
    "paged_attention": lambda m: (
        *(m.floats(1, 2, 16), m.floats(1, 2, 16), *caches(m)),
        *(2, 0.25, m.tensor([[2, 0]]), m.tensor([20]), 16, 20),
    ),
    "copy_blocks": lambda m: (*([cache] for cache in caches(m)), m.tensor([[0, 2]])),
    "swap_blocks": lambda m: (caches(m)[0], caches(m)[0], m.tensor([[0, 2]])),
}


def in_vllm_order(name):
    return lambda make: Trial(getattr(ops, name), None, IN_VLLM_ORDER[name](make))


ONE_OF_EACH = "linear w4 x1", "attention decode", "fused_moe dense"
ON_A_GPU = "linear w4 x1", "linear w4 x130", "linear int8 x1", "norm_and_quantize"
ON_A_GPU += "dense_matmul", "sandwich_norm", "gate_and_quantize"
ON_A_GPU += "attention decode", "fused_moe dense"
CASES = {f"vllm {name}": (in_vllm_order(name), False) for name in IN_VLLM_ORDER}
CASES |= {name: (TRIALS[name], False) for name in TRIALS if " " not in name or name in ONE_OF_EACH}
CASES |= {f"gpu {name}": ((TRIALS | GPU_TRIALS)[name], True) for name in ON_A_GPU}
ON_HOPPER = "split int8", "grouped dense", "cutlass_matmul", "gather_keys", "merge_attention"
CASES |= {f"gpu {name}": (HOPPER_TRIALS[name], True) for name in ON_HOPPER}


class Calls(TorchDispatchMode):
    """Notes the calls to our ops that a compiled function would make, and their arguments."""

    def __init__(self, trial):
        super().__init__()
        self.made = {}
        compiling = {"is_compiling": lambda: not self.inside}
        self.inside = False
        with patch.multiple(native, **compiling), patch.multiple(registry, **compiling), self:
            trial.op(*trial.args, **trial.kwargs)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "octavo":
            self.made[op] = tree_map_only(torch.Tensor, torch.clone, args)
        self.inside = True
        result = op(*args, **kwargs or {})
        self.inside = False
        return result


def device_for(on_gpu):
    return emulator.SM_90.selected() if on_gpu else nullcontext()


def prepared(prepare):
    return prepare(Inputs(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.extended
def test_opcheck(case):
    prepare, on_gpu = CASES[case]
    with device_for(on_gpu):
        calls = Calls(prepared(prepare)).made
        assert calls
        for op, args in calls.items():
            torch.library.opcheck(op, args)


@pytest.mark.parametrize("case", CASES)
def test_compiles_as_one_graph_with_the_same_result(case):
    prepare, on_gpu = CASES[case]
    torch.compiler.reset()
    with device_for(on_gpu):
        eager, trial = prepared(prepare), prepared(prepare)
        compiled = torch.compile(trial.op, fullgraph=True, backend="aot_eager")
        result = compiled(*trial.args, **trial.kwargs), trial.args, trial.kwargs
        expected = eager.op(*eager.args, **eager.kwargs), eager.args, eager.kwargs
    assert disagreement(Trial(lambda: result, lambda: expected, ()), 0) is None


def test_the_cases_reach_every_op_and_every_kernel():
    reached = set()
    for prepare, on_gpu in CASES.values():
        with device_for(on_gpu):
            reached |= {op.name() for op in Calls(prepared(prepare)).made}
    assert reached == {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("octavo::")}
    kernels = {name for name, value in vars(_C).items() if "Tensor" in (value.__doc__ or "")}
    assert kernels == set(native.KERNELS), "list it in native.KERNELS, and give doctor a trial"


def test_importing_the_ops_loads_nothing_else():
    code = "import sys, octavo.ops; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("octavo.")} == {"ops", "_C"}
    assert not {"transformers", "torch._dynamo", "fastapi"} & set(loaded)
