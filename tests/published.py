"""Rewrites a saved model in the formats in which large models are published."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def block_fp8(matrix, block=32):
    """Like each of these, gives the module's tensors by suffix, and the matrix that they mean."""
    rows, columns = matrix.shape
    scales = (1 + torch.rand(-(-rows // block), -(-columns // block))) / 200
    each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
    values = (matrix / each).to(FP8)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * each


def packed_int4(matrix):
    """compressed-tensors' symmetric groups of 32."""
    groups = matrix.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    words = ((codes.long() + 8).view(len(matrix), -1, 8) << torch.arange(0, 32, 4)).sum(2)
    stored = {"weight_packed": words.int(), "weight_scale": scales[..., 0]}
    return stored | {"weight_shape": torch.tensor(matrix.shape).int()}, (codes * scales).flatten(1)


def nvfp4(matrix, factor=2**-9):
    """ModelOpt's."""
    groups = matrix.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2, keepdim=True) / 6 / factor).to(FP8)
    codes = ((groups / scales.float() / factor)[..., None] - E2M1).abs().argmin(3)
    pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    stored = {
        "weight": pairs,
        "weight_scale": scales[..., 0],
        "weight_scale_2": torch.tensor(factor),
    }
    return stored, (E2M1[codes] * scales.float() * factor).flatten(1)


def quantize(folder, model, rules, **settings):
    """Store the modules that match each pattern of `rules` as its function does.

    `settings` are added to config.json. Returns transformers' model of the rounded weights.
    """
    path = folder / "model.safetensors"
    rounded, stored = load_file(path), load_file(path)
    for name, matrix in rounded.items():
        module = name.removesuffix(".weight")
        if rule := next((f for pattern, f in rules.items() if re.search(pattern, module)), None):
            tensors, rounded[name] = rule(matrix)
            del stored[name]
            stored |= {f"{module}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
    assert stored.keys() != rounded.keys() or any(t.dtype == FP8 for t in stored.values())
    path.unlink()
    save_file(rounded, path)
    model = type(model).from_pretrained(folder, attn_implementation="eager")
    path.unlink()  # transformers may still have it mapped.
    save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return model
