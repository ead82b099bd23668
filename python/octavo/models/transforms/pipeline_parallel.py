"""Pipeline parallelism, applied to a model from outside: each stage keeps a run of blocks."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch, Layer
from octavo.layers.norm import Norm
from octavo.models.decoder import Decoder
from octavo.weights.repository import LoadError


def plan_stages(model: Decoder, stages: int) -> list[int]:
    """How many blocks each stage gets. The last has fewer, as it also has the head."""
    blocks = len(model.blocks)
    if stages > blocks:
        raise LoadError(
            f"pipeline_parallel_size={stages} cannot work: the model has {blocks} layers. "
            f"It may be 1 to {blocks}."
        )
    weights = sum(layer.weight_count for layer in _layers(model.blocks)) / blocks
    # Only a token that is sampled from passes through the head: about every second one.
    head = 0 if model.pooling else model.head.weight_count / weights / 2
    last = min(max(round((blocks + head) / stages - head), 1), blocks - stages + 1)
    each, extra = divmod(blocks - last, max(stages - 1, 1))
    counts = [each + (i < extra) for i in range(stages - 1)] + [last]
    if counts[0] < model.first_stage_blocks:
        raise LoadError(
            f"pipeline_parallel_size={stages} cannot work: the first stage would have {counts[0]} "
            f"layers, and images feed the first {model.first_stage_blocks}. Use fewer stages."
        )
    return counts


class Stage:
    """One stage of a pipeline, which removes the others' modules from a model and runs the rest.

    Between stages, the residual stream is passed in place of token ids and hidden states.
    """

    received: Tensor
    """The buffer that the runner receives the residual stream into; the first stage has none."""

    def __init__(self, model: Decoder, counts: list[int], stage: int) -> None:
        self._model = model
        self.first, self.last = stage == 0, stage == len(counts) - 1
        self.width = model.architecture.hidden_size
        held = range(sum(counts[:stage]), sum(counts[: stage + 1]))
        names, before = model.names, set(_layers(model))
        others = [f"{names.base}{names.block}.{i}" for i in range(sum(counts)) if i not in held]
        model.blocks = model.blocks[held.start : held.stop]
        for name in list(model._modules):
            is_held = self.last if name in model.last_stage_modules else self.first
            if name != "blocks" and not is_held:
                delattr(model, name)
        others += [name for layer in before - set(_layers(model)) for name in layer.names]
        # The other stages' tensors will not be read here.
        model.ignored_tensors = re.compile(
            f"{model.ignored_tensors.pattern}|^({re.escape(names.base)})?"
            f"({'|'.join(re.escape(name.removeprefix(names.base)) for name in others)})\\."
        )
        if not self.last:
            # A weightless norm adds the last branch just as the next stage's first norm would.
            self._adder = Norm(
                "", self.width, replace(model.architecture.norm, weight=False, bias=False)
            )
            model.add_module("adder", self._adder)

    def __call__(self, batch: Batch) -> Tensor:
        if self.first:
            residual = self._model.embed(batch)
        else:  # Blocks work in place, and a GPU runs a step twice when it captures it.
            received = self.received[: len(batch.token_ids)]
            residual = torch.empty(received.shape, dtype=received.dtype, device=received.device)
            ops.copy(residual, received)
        residual, branch = self._model.run_blocks(residual, batch)
        if self.last:
            return self._model.finish(residual, branch)
        if branch is not None:
            self._adder(residual, branch)
        return residual


def _layers(module: nn.Module) -> list[Layer]:
    return [each for each in module.modules() if isinstance(each, Layer)]
