"""Pipeline parallelism, applied to a model from outside: each stage keeps a run of blocks."""

import re
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.attention import SharedCacheAttention
from octavo.layers.base import Batch, Layer
from octavo.layers.norm import Norm
from octavo.layers.sparse import ReusedSelection, TopEntries
from octavo.models.decoder import Decoder
from octavo.weights.repository import LoadError


def plan_stages(model: Decoder, stages: int) -> list[int]:
    """How many blocks each stage gets. The last has fewer, as it also has the head."""
    blocks = len(model.blocks)
    together = _inseparable(model)
    if stages > (most := blocks - together + 1):
        sharing = f", and its last {together} share keys and values" if together > 1 else ""
        raise LoadError(
            f"pipeline_parallel_size={stages} cannot work: the model has {blocks} layers{sharing}. "
            f"It may be 1 to {most}."
        )
    weights = sum(layer.weight_count for layer in _layers(model.blocks)) / blocks
    # Only a token that is sampled from passes through the head: about every second one.
    head = 0 if model.pooling else model.head.weight_count / weights / 2
    last = min(max(round((blocks + head) / stages - head), together), blocks - stages + 1)
    each, extra = divmod(blocks - last, max(stages - 1, 1))
    counts = [each + (i < extra) for i in range(stages - 1)] + [last]
    counts = _with_selections_whole(model, counts)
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
        self.width = model.stream_width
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
            a = model.architecture
            self._adder = Norm("", a.hidden_size, replace(a.norm, weight=False, bias=False))
            model.add_module("adder", self._adder)

    def embed(self, batch: Batch) -> Tensor:
        """The input of this stage's first block."""
        return self._model.embed(batch) if self.first else working_copy(self.received, batch)

    def __call__(self, batch: Batch) -> Tensor:
        residual, branch = self._model.run_blocks(self.embed(batch), batch)
        if self.last:
            return self._model.finish(residual, branch)
        if branch is not None:
            self._adder(residual, branch)
        return residual


def working_copy(buffer: Tensor, batch: Batch) -> Tensor:
    """A copy of a step's rows: blocks work in place, and a GPU runs a captured step twice."""
    rows = buffer[: len(batch.token_ids)]
    copy = torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
    ops.copy(copy, rows)
    return copy


def _inseparable(model: Decoder) -> int:
    """How many blocks the last stage must have: all from the first whose cache another reads."""
    read = {each.source for each in model.modules() if isinstance(each, SharedCacheAttention)}
    sources = (i for i, block in enumerate(model.blocks) if not read.isdisjoint(block.modules()))
    return len(model.blocks) - next(sources, len(model.blocks) - 1)


def _with_selections_whole(model: Decoder, counts: list[int]) -> list[int]:
    """The nearest plan in which no stage needs the selection of an earlier stage's indexer."""
    blocks = len(model.blocks)
    starts, reuses = [], False  # The blocks that may begin a stage, but for the first.
    for i in range(blocks - 1, 0, -1):
        kinds = {type(each) for each in model.blocks[i].modules()}
        reuses = ReusedSelection in kinds or (reuses and TopEntries not in kinds)
        starts += [] if reuses else [i]
    if len(counts) > (most := len(starts) + 1):
        raise LoadError(
            f"pipeline_parallel_size={len(counts)} cannot work: a layer whose indexer_types is "
            f"'shared' must be in the stage of the indexer before it. It may be 1 to {most}."
        )
    cuts = [blocks]
    for stage in range(len(counts) - 1, 0, -1):
        earlier = sorted(start for start in starts if start < cuts[0])
        wanted = sum(counts[:stage])
        cuts.insert(0, min(earlier[stage - 1 :], key=lambda start: abs(start - wanted)))
    return [end - start for start, end in pairwise([0, *cuts])]


def _layers(module: nn.Module) -> list[Layer]:
    return [each for each in module.modules() if isinstance(each, Layer)]
