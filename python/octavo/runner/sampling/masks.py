"""Grammar masks, applied to logits."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from octavo.core.step import Masks
from octavo.runner.device import upload


def apply_masks(logits: Tensor, masks: Masks) -> None:
    """Send to minus infinity the tokens that each row's mask lacks, and those beyond its end."""
    device, vocabulary = logits.device, logits.shape[1]
    bits = np.zeros((len(masks), -(-vocabulary // 8)), np.uint8)
    for row, mask in zip(bits, masks.values(), strict=True):
        row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
    biases = _biases(device).index_select(0, upload(bits, device, np.uint8).view(-1).int())
    logits.index_add_(0, upload(list(masks), device), biases.view(len(masks), -1)[:, :vocabulary])


@cache
def _biases(device: torch.device) -> Tensor:
    """For each value of a mask's byte, what to add to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf), device, np.float32)
