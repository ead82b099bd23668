"""From hidden states to the embedding of each prompt that a step completes."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from octavo.core.step import StepPlan, StepResult
from octavo.models.config.pooling import Pooling
from octavo.runner.device import download
from octavo.runner.sequence_table import SequenceTable


def pool(
    plan: StepPlan, hidden: Tensor, pooling: Pooling, table: SequenceTable
) -> Callable[[], StepResult]:
    """A pooling that reads all tokens has them in one step: see `Model.no_chunking`."""
    steps = zip(plan.seq_indices, plan.starts, plan.counts, accumulate(plan.counts), strict=True)
    pooled = {
        i: pooling(hidden[end - count : end])
        for i, (seq_index, start, count, end) in enumerate(steps)
        if start + count == table.admissions[seq_index].prompt_length
    }
    if not pooled:
        return StepResult
    fetch = download(torch.stack(list(pooled.values())))

    def collect() -> StepResult:
        result, fetched = StepResult(), fetch()[0]
        for i, vector, finite in zip(
            pooled, fetched.numpy(), fetched.isfinite().all(1), strict=True
        ):
            if finite:
                result.embeddings[i] = vector.tobytes()
            else:
                result.errors[i] = "the embedding is not finite; if dtype is float16, try bfloat16"
        return result

    return collect
