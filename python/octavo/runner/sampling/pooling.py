"""Pooling the hidden states of each prompt that a step completes into its embedding."""

from collections.abc import Callable
from itertools import accumulate

from torch import Tensor

from octavo.core.step import StepPlan, StepResult
from octavo.models.pooler import Pooler
from octavo.runner.device import download
from octavo.runner.sequence_table import SequenceTable


def pool(
    plan: StepPlan, hidden: Tensor, pooler: Pooler, table: SequenceTable
) -> Callable[[], StepResult]:
    """Start pooling, and return a function that waits for the result.

    A pooler that reads all of a prompt's tokens gets them in one step: see `Model.no_chunking`.
    """
    chunks = zip(plan.seq_indices, plan.starts, plan.counts, accumulate(plan.counts), strict=True)
    complete = {
        i: hidden[end - count : end]
        for i, (seq_index, start, count, end) in enumerate(chunks)
        if start + count == table.admissions[seq_index].prompt_length
    }
    if not complete:
        return StepResult
    indices, fetch = list(complete), download(pooler(list(complete.values())))

    def collect() -> StepResult:
        result, vectors = StepResult(), fetch()[0]
        for i, vector, finite in zip(
            indices, vectors.numpy(), vectors.isfinite().all(1), strict=True
        ):
            if finite:
                result.embeddings[i] = vector.tobytes()
            else:
                result.errors[i] = "the embedding is not finite; if dtype is float16, try bfloat16"
        return result

    return collect
