"""Wrappers that put our layers in place of transformers' modules, and the weights left over.

A wrapper gives zeros until it is loaded, so that a model can be tried before it is downloaded.
"""

import re
from collections.abc import Iterable
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.moe import Experts
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""transformers' two parameters for all experts, and the modules of one expert that they stack."""


class _Wrapper(nn.Module):
    """Our `layer` in place of a module, which answers for other attributes until it is dropped."""

    layer: Any
    was_read = False

    def __init__(self, original: nn.Module, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        vars(self)["original"] = original  # Not as a child, whose weights would be loaded.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not hasattr(vars(self).get("original"), name):
                raise
        self.was_read = True
        return getattr(vars(self)["original"], name)


class _Linear(_Wrapper):
    """Our linear layer as torch's. `bias` is for a tied head, whose embedding has none."""

    def __init__(
        self, original: nn.Module, layer: Linear, bias: nn.Parameter | None = None
    ) -> None:
        super().__init__(original, layer)
        if bias is not None:
            self._parameters["bias"] = bias

    def forward(self, x: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros(*x.shape[:-1], sum(self.layer.parts.values()))
        out = self.layer(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])
        return out + self.bias if "bias" in self._parameters else out


class _Lookup(_Wrapper):
    def forward(self, ids: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros(*ids.shape, self.layer.in_features)
        return self.layer.lookup(ids.flatten().int()).unflatten(0, ids.shape)


class _Experts(_Wrapper):
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not _is_loaded(self.layer):
            return torch.zeros_like(x)
        routing = ops.Routing(weights.float().contiguous(), ids.int().contiguous())
        return self.layer(x.contiguous(), routing)


class Swap:
    """The replacement of what our layers can compute, in the decoder and around it.

    A family may read a module's attributes, and not only call it. So try the model once, and then
    `finish`, which gives such modules back.
    """

    def __init__(self, hf: Any, decoder: nn.Module) -> None:
        names = {module: name for name, module in hf.named_modules()}
        table, head = hf.get_input_embeddings(), hf.get_output_embeddings()
        self.table, self.head = names[table], names[head]
        self.tied = f"{self.head}.weight" in hf.get_expanded_tied_weights_keys(all_submodels=True)
        self._hf = hf
        self._wrappers: dict[str, _Wrapper] = {}

        embedding = Embedding(self.table, *table.weight.shape)
        if type(table) is nn.Embedding:
            self._wrappers[self.table] = _Lookup(table, embedding)
        routers = _routers(decoder)
        module: Any
        for module in (head, *decoder.modules()):
            name = names[module]
            if module is head and self.tied:
                self._wrappers[name] = _Linear(module, embedding, head.bias)
            elif type(module) in (nn.Linear, Conv1D) and module not in routers:
                self._wrappers[name] = _Linear(module, _linear_like(module, name))
            elif activation := _fusable_activation(module):
                count, width, inner = module.down_proj.shape
                experts = Experts(name, count, width, inner, activation)
                self._wrappers[name] = _Experts(module, experts)
        if self.head in self._wrappers:
            self._wrappers[self.head].layer.role = "head"
        for name, wrapper in self._wrappers.items():
            hf.set_submodule(name, wrapper)

    def finish(self) -> None:
        for name, wrapper in self._wrappers.items():
            original = vars(wrapper).pop("original")
            if not wrapper.was_read:
                continue
            if self.tied and name == self.head:
                raise LoadError("it reads the weights of its tied head")
            self._hf.set_submodule(name, original)


def _linear_like(module: Any, name: str) -> Linear:
    transposed = isinstance(module, Conv1D)
    outputs, inputs = (module.weight.T if transposed else module.weight).shape
    return Linear(inputs, {name: outputs}, bias=module.bias is not None, transposed=transposed)


class RemainingTensors(Layer):
    """The parameters and buffers that stay with transformers' modules."""

    def __init__(self, hf: Any, decoder: nn.Module) -> None:
        super().__init__()
        self._stored = dict(hf.state_dict(keep_vars=True))
        self._buffers_of = hf.buffers
        self._kept_in_float32 = hf._get_dtype_plan
        candidates = set(decoder.modules()) - _routers(decoder)
        self.matrices = [
            name
            for name, module in hf.named_modules()
            for weight in module.parameters(recurse=False)
            if module in candidates
            and (isinstance(module, nn.Linear) or (weight.dim() == 3 and min(weight.shape) > 1))
        ]
        """The remaining modules that quantisation is meant for, and cannot reach."""

    @property
    def weight_count(self) -> int:
        return sum(tensor.numel() for tensor in self._stored.values())

    def keep_only(self, modules: Iterable[nn.Module]) -> list[str]:
        """Empty all other tensors, so that a use of one fails. Returns their names."""
        kept = {id(t) for each in modules for t in each.state_dict(keep_vars=True).values()}
        dropped = [name for name, tensor in self._stored.items() if id(tensor) not in kept]
        for name in dropped:
            self._stored.pop(name).data = torch.empty(0)
        return dropped

    def load(self, loader: Loader) -> None:
        usual = activation_dtype(loader.dtype, loader.device)
        # Such as a router's bias, which would choose other experts if it were rounded.
        exact = [each.replace("*", ".*") for each in self._kept_in_float32(usual)]
        for name, tensor in self._stored.items():
            if tensor.is_floating_point():
                stored = self._read(loader, name, tensor.shape)
                dtype = torch.float32 if any(re.search(each, name) for each in exact) else usual
            else:
                stored, dtype = loader.checkpoint.read(name, *tensor.shape), tensor.dtype
            tensor.data = stored.to(loader.device, dtype, copy=True)
        for buffer in self._buffers_of():
            buffer.data = buffer.to(loader.device)

    def _read(self, loader: Loader, name: str, shape: torch.Size) -> Tensor:
        experts, _, kind = name.rpartition(".")
        if loader.checkpoint.peek(f"{name}.weight") is not None:
            return loader.tensor(f"{name}.weight", *shape)
        if not (experts.endswith(".experts") and kind in _STACKS):
            return loader.tensor(name, *shape)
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
