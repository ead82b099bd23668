"""Running a model's last blocks only for the tokens whose logits are wanted.

Once the last cache is written, a token leaves no trace but its logits. So a prompt takes two
passes: all its tokens go as far as that write, and only the end of each chunk from there on.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch
from octavo.layers.rotary import StepRotary
from octavo.models.blocks.transformer import TailBlock
from octavo.models.decoder import Decoder
from octavo.models.model import Model
from octavo.models.transforms.pipeline_parallel import Stage, working_copy
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sequence_table import SequenceTable


def has_tail(model: Model) -> bool:
    """Whether the model's last caching block can stop at its write, and `Batch` is all it needs."""
    if not isinstance(model, Decoder) or model.pooling:
        return False
    by_row = any(isinstance(each, StepRotary) for each in model.modules())
    return isinstance(model.blocks[_last_caching(model)], TailBlock) and not by_row


class Tail:
    """A model's last caching block, and the query-only blocks after it."""

    def __init__(
        self, instance: ModelInstance, stage: Stage | None, limits: Limits, table: SequenceTable
    ) -> None:
        model = instance.model
        assert isinstance(model, Decoder)
        self._table = table
        own: list[Any] = list(model.blocks[_last_caching(model) :])
        before: list[Any] = [*model.blocks[: -len(own)], own[0].write_cache]
        self._stream, self._hidden = (
            lazy_zeros((limits.max_step_tokens, width), instance.activation_dtype, instance.device)
            for width in (model.stream_width, model.hidden_size)
        )

        def begin(batch: Batch) -> Tensor:
            return model.run_through(before, (stage or model).embed(batch), batch)[0]

        def finish(batch: Batch) -> Tensor:
            return model.finish(*model.run_through(own, working_copy(self._stream, batch), batch))

        self._whole = instance.run
        self._begin, self._finish = (instance.add_pass(limits, table, f) for f in (begin, finish))

    def run(self, plan: StepPlan, hooks: Sequence[StepHook]) -> Tensor:
        """A row for each token of the plan: its final hidden state, if its logits are wanted."""
        wanted = self._wanted(plan)
        if wanted == plan.counts:
            return self._whole(plan)
        stream = self._begin.run(plan)
        hidden = self._hidden[: len(stream)]
        ends, rows = StepPlan(), list[int]()
        for i, end in enumerate(accumulate(plan.counts)):
            if count := wanted[i]:
                ends.seq_indices.append(plan.seq_indices[i])
                ends.starts.append(plan.starts[i] + plan.counts[i] - count)
                ends.counts.append(count)
                rows += range(end - count, end)
        if not rows:
            return hidden
        for hook in hooks:
            hook.before_logits(rows)
        index = upload(rows, stream.device, "int64")
        torch.index_select(stream, 0, index, out=self._stream[: len(rows)])
        return hidden.index_copy_(0, index, self._finish.run(ends))

    def _wanted(self, plan: StepPlan) -> list[int]:
        """How many of each sequence's last tokens reach the head."""
        wanted = [0] * len(plan.counts)
        for i, drafts in zip(plan.sampled, plan.drafts, strict=True):
            wanted[i] = 1 + drafts
        for i, (start, count) in enumerate(zip(plan.starts, plan.counts, strict=True)):
            admission = self._table.admissions[plan.seq_indices[i]]
            if admission.logprobs_from is not None:
                first = max(start, admission.logprobs_from - 1)
                if first < admission.prompt_length - 1:
                    wanted[i] = max(wanted[i], start + count - first)
        return wanted


def _last_caching(model: Decoder) -> int:
    return -1 - model.architecture.query_only_layers
