"""The trials of the ops that read logits."""

import torch

from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import Inputs, named


def penalize(make: Inputs) -> Trial:
    seen = map(make.tensor, ([[3, 9, 3, 500], [7, 7, 1, 0]], [1, 0], [1, 2], [3, 4]))
    penalties = make.tensor([[1.3, 1], [0.5, 0], [0.2, 0.4]], torch.float32)
    return named("penalize", make.logits(), *seen, *penalties)


def sample(make: Inputs) -> Trial:
    temperature, min_p, top_p = make.tensor([[0.8, 0], [0.01, 0], [0.9, 1]], torch.float32)
    top_k, seeds, at = make.tensor([50, 0]), make.tensor([1, 2], torch.int64), make.tensor([9, 0])
    return named("sample", make.logits(), temperature, min_p, top_k, top_p, seeds, at)
