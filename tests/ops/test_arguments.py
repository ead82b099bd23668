"""Bad arguments raise; they never crash."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from octavo import _C, ops
from tests.ops.harness import ints, random_cache


def valid_calls():
    """One good call of each native op."""
    cache = random_cache(2, 1, 16, 16, torch.float32)
    caches, silu = (cache.keys, cache.values, torch.ones(2, 1)), _C.Activation.silu
    r, two = torch.rand, lambda: ints([1, 1])
    projections = r(2, 2, 16), r(2, 1, 16), r(2, 1, 16)
    sequences = ints([[1]]), ints([0, 2]), ints([5])
    attention_options = 1.0, True, 0, 0.0, r(2), r(2), two(), 0, None, None
    plain = _C.Encoding.plain, None
    experts = r(2, 2, 8, 16), *plain, r(2, 1, 4, 16), *plain
    adapted = ints([[[0, 8, 0, 3, 0]]]), ints([1, 0]), ints([0, 2])
    history = r(2, 3).int(), two()
    return {
        "embed": [r(2, 8), r(3, 8), two(), 1.0, False, _C.Encoding.plain],
        "norm": [r(2, 8), r(2, 8), r(2, 8), r(8), r(8), 1e-5, True, 1.0],
        "activate": [r(2, 8), r(2, 16), silu, True],
        "linear": [r(2, 8), r(2, 4), r(1, 4, 16), r(16), silu, False, _C.Encoding.plain, None],
        "rotate_and_cache": [
            *projections,
            r(16),
            r(16),
            1e-6,
            two(),
            r(2, 8),
            0,
            *caches,
            two(),
            1,
        ],
        "attention": [r(2, 2, 16), r(2, 2, 16), *caches, *sequences, *attention_options],
        "copy_pages": [r(1, 2, 8), r(1, 2, 8), ints([[0, 1]])],
        "topk_softmax": [r(2, 1), two()[:, None], r(2, 8), True, r(8)],
        "moe_align_block_size": [r(8).int(), two(), ints([0]), two()[:, None], 2, 4, None],
        "fused_moe": [
            r(2, 8),
            r(2, 8),
            r(2, 1),
            two()[:, None],
            *experts,
            silu,
            True,
            r(2, 8),
            r(2, 1),
            r(2, 4),
            *(r(2, 32), r(2, 16), 7.0, 1.7, 1.0),
            *(None, *plain),
        ],
        "sum_experts": [r(2, 8), r(2, 1, 8), r(2, 1), two()[:, None], 2, r(2, 8), r(2, 1)],
        "lora_shrink": [r(2, 16), r(2, 7), r(1, 1, 8, 16), *adapted],
        "lora_lookup": [r(2, 16), two(), 7, r(1, 1, 8, 16), *adapted],
        "lora_expand": [r(2, 8), r(2, 16), r(1, 4, 16), *adapted],
        "penalize": [r(2, 8), ints([[1], [2]]), two(), two(), two(), *r(3, 2), r(2, 8).int()],
        "sample": [two(), r(2, 8), r(2), r(2), two(), r(2), two().long(), two(), *history],
        "logprobs": [r(2), two(), r(2, 3).int(), r(2, 3), r(2, 8), two()],
    }


def tensor_positions(arguments):
    return [i for i, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]


@pytest.mark.parametrize("name", valid_calls())
@pytest.mark.parametrize(
    "damage", [torch.Tensor.double, torch.Tensor.byte, lambda t: t[None, None], lambda t: t.sum()]
)
def test_every_tensor_has_its_dtype_and_rank_checked(name, damage):
    arguments = valid_calls()[name]
    getattr(_C, name)(*arguments)
    for i in tensor_positions(arguments):
        with pytest.raises(ValueError):
            getattr(_C, name)(*arguments[:i], damage(arguments[i]), *arguments[i + 1 :])


DAMAGE = [
    lambda t: None,
    lambda t: t[:0],
    lambda t: t[..., :1],
    lambda t: t[:1].expand(t.shape),
    lambda t: t.transpose(0, -1),
    lambda t: torch.cat([t, t]),
    lambda t: torch.full_like(t, 2**31 - 1),
    lambda t: torch.full_like(t, -(2**31)),
    lambda t: t * torch.nan if t.is_floating_point() else -t,
    lambda t: t.bfloat16(),
]


@settings(max_examples=1500)
@given(st.data())
def test_damaged_arguments_never_crash(data):
    calls = valid_calls()
    name = data.draw(st.sampled_from(sorted(calls)))
    arguments = calls[name]
    for i in data.draw(st.sets(st.sampled_from(tensor_positions(arguments)), max_size=2)):
        arguments[i] = data.draw(st.sampled_from(DAMAGE))(arguments[i])
    try:
        getattr(_C, name)(*arguments)
    except ValueError as error:
        assert str(error).startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("embed", 2, [0, 3], "outside the table"),
        ("rotate_and_cache", 6, [0, 2], "outside the cos_sin table"),
        ("rotate_and_cache", 12, [0, 32], "outside the cache"),
        ("attention", 5, [[2]], "outside the cache"),
        ("attention", 6, [0, 3], "query_starts"),
        ("attention", 7, [17], "fit its page table"),
        ("copy_pages", 2, [[0, 2]], "outside the cache"),
        ("lora_shrink", 3, [[[0, 8, 9, 8, 0]]], "do not fit the layer"),
        ("lora_shrink", 4, [0, 2], "not that of a token"),
        ("lora_lookup", 1, [0, 7], "outside the table"),
        ("lora_expand", 3, [[[0, 8, 0, 3, 2]]], "do not fit the layer"),
        ("lora_expand", 3, [[[1, 8, 0, 3, 0]]], "do not fit the layer"),
        ("lora_expand", 5, [0, 3], "starts must ascend"),
        ("penalize", 1, [[1], [8]], "out of range"),
        ("sample", 7, [0, 3], "outside history"),
        ("sample", 9, [0, 2], "outside history"),
        ("logprobs", 5, [0, 8], "not a token id"),
    ],
)
def test_indices_are_checked(cpu, name, position, value, message):
    arguments = valid_calls()[name]
    arguments[position] = ints(value)
    with pytest.raises(ValueError, match=message):
        getattr(_C, name)(*arguments)


def test_a_message_names_the_op_the_argument_and_both_shapes():
    with pytest.raises(ValueError, match=r"norm: weight must have shape \[8\], not \[7\]"):
        ops.norm(torch.ones(2, 8), torch.ones(7), eps=0)


def test_fake_tensors_are_refused():
    with FakeTensorMode(), pytest.raises((ValueError, RuntimeError), match=r"(?i)fake"):
        ops.activate(torch.ones(2, 8), "relu")


def test_the_environment_forces_a_level():
    def run(level):
        command = [sys.executable, "-c", "from octavo import ops; print(ops.cpu_level())"]
        environment = os.environ | {"OCTAVO_CPU_LEVEL": level}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert run("portable").stdout.strip() == "portable"
    assert "no CPU level 'sse9'; set OCTAVO_CPU_LEVEL to portable" in run("sse9").stderr
