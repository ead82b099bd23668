"""Wrappers that put our layers in place of transformers' modules, and the weights left over.

A wrapper gives zeros until it is loaded, so that a model can be tried before it is downloaded.
"""

import re
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.pytorch_utils import Conv1D

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.moe import Experts
from octavo.models.blocks.experts import MIXTRAL_EXPERTS, STACKED_EXPERTS
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""transformers' two parameters for all experts, and the modules of one expert that they stack."""


class _Linear(nn.Module):
    """Our linear layer as torch's. `bias` is for a tied head, whose embedding has none."""

    def __init__(self, layer: Linear, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.layer = layer
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros(*x.shape[:-1], sum(self.layer.parts.values()))
        out = self.layer(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])
        return out if self.bias is None else out + self.bias


class _Lookup(nn.Module):
    def __init__(self, layer: Embedding) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, ids: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros(*ids.shape, self.layer.in_features)
        return self.layer.lookup(ids.flatten().int()).unflatten(0, ids.shape)


class _Experts(nn.Module):
    def __init__(self, layer: Experts) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros_like(x)
        routing = ops.Routing(weights.float().contiguous(), ids.int().contiguous())
        return self.layer(x.contiguous(), routing)


def swap_layers(hf: Any, tied: bool) -> tuple[str, str]:
    """Replace what our layers can compute. Return the names of the embedding and of the head."""
    names = {module: name for name, module in hf.named_modules()}
    table, head = hf.get_input_embeddings(), hf.get_output_embeddings()
    embedding = Embedding(names[table], *table.weight.shape)
    routers = _routers(hf)
    for module, name in names.items():
        if module is table and type(table) is nn.Embedding:
            hf.set_submodule(name, _Lookup(embedding))
        elif module is head and tied:
            hf.set_submodule(name, _Linear(embedding, head.bias))
        elif type(module) in (nn.Linear, Conv1D) and module not in routers:
            transposed = isinstance(module, Conv1D)
            outputs, inputs = (module.weight.T if transposed else module.weight).shape
            bias = module.bias is not None
            linear = Linear(inputs, {name: outputs}, bias=bias, transposed=transposed)
            hf.set_submodule(name, _Linear(linear))
        elif activation := _fusable_activation(module):
            count, width, inner = module.down_proj.shape
            hf.set_submodule(name, _Experts(Experts(name, count, width, inner, activation)))
    hf.get_submodule(names[head]).layer.role = "head"
    return names[table], names[head]


def respellings(hf: Any) -> dict[str, str]:
    """The other names that the family's checkpoints use, from transformers' own table."""
    renames = {}
    for rule in get_model_conversion_mapping(hf, add_legacy=False):
        source, target = rule.source_patterns[0], rule.target_patterns[0]
        if not isinstance(rule, WeightConverter):
            whole = "(?![a-zA-Z0-9])" if source[-1].isalnum() else ""
            renames[source + whole] = target
        elif not (r"experts.*." in source and target.rpartition(".")[2] in _STACKS):
            raise LoadError(f"transformers rearranges the {source} of its checkpoints as it loads")
    return renames | MIXTRAL_EXPERTS | STACKED_EXPERTS


class RemainingTensors(Layer):
    """The parameters and buffers that stay with transformers' modules."""

    def __init__(self, hf: nn.Module) -> None:
        super().__init__()
        self._stored = dict(hf.state_dict(keep_vars=True))
        self._buffers_of = hf.buffers
        routers = _routers(hf)
        self.matrices = [
            name
            for name, module in hf.named_modules()
            for weight in module.parameters(recurse=False)
            if module not in routers
            and (isinstance(module, nn.Linear) or (weight.dim() == 3 and min(weight.shape) > 1))
        ]
        """The remaining modules that quantisation is meant for, and cannot reach."""

    @property
    def weight_count(self) -> int:
        return sum(tensor.numel() for tensor in self._stored.values())

    def load(self, loader: Loader) -> None:
        dtype = activation_dtype(loader.dtype, loader.device)
        for name, tensor in self._stored.items():
            stored = self._read(loader, name, tensor.shape)
            tensor.data = stored.to(loader.device, dtype, copy=True)
        for buffer in self._buffers_of():
            buffer.data = buffer.to(loader.device)

    def _read(self, loader: Loader, name: str, shape: torch.Size) -> Tensor:
        experts, _, kind = name.rpartition(".")
        if not (experts.endswith(".experts") and kind in _STACKS):
            return loader.tensor(name, *shape)
        if loader.checkpoint.peek(f"{name}.weight") is not None:
            return loader.tensor(f"{name}.weight", *shape)
        (count, rows, columns), parts = shape, _STACKS[kind]
        names = [f"{experts}.{e}.{part}.weight" for e in range(count) for part in parts]
        return torch.cat([loader.matrix(n, rows // len(parts), columns) for n in names]).view(shape)


def _is_loaded(layer: Layer) -> bool:
    return hasattr(layer, "packed")


def _routers(hf: nn.Module) -> set[nn.Module]:
    """The routers. They are not swapped: none is quantised, and some families read the weights."""
    return {
        module
        for block in hf.modules()
        for name, child in block.named_children()
        if re.fullmatch("gate|router|shared_expert_gate", name) and hasattr(block, "experts")
        for module in child.modules()
    }


def _fusable_activation(module: Any) -> ops.Activation | None:
    """The activation of a module of experts that are plain gated MLPs; None for any other."""
    if dict(module.named_parameters(recurse=False)).keys() != _STACKS.keys():
        return None
    usual = {"is_concatenated": True, "is_transposed": False, "has_post_expert_norm": False}
    if any(getattr(module, key, None) != value for key, value in usual.items()):
        return None
    # Identify it by its outputs, since families clamp and scale their gates in their own ways.
    sizes = torch.logspace(-2, 4, module.down_proj.shape[2])
    probe = torch.cartesian_prod(*2 * [torch.tensor([-1.0, 1])]).kron(sizes)
    gated = module._apply_gate(probe)
    for activation in get_args(ops.Activation):
        if torch.allclose(ops.activate(probe, activation, gated=True), gated, atol=1e-5):
            return activation
    return None
