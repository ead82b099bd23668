"""Choosing the limits of a step, where the options leave them open."""

import torch

from octavo.models.model import Model
from octavo.weights.repository import LoadError


def max_sequences(asked: int | None, model: Model, gpu_bytes: int) -> int:
    """How many sequences may run at once. `gpu_bytes` is the GPU's whole memory, or 0 on a CPU."""
    # A GPU keeps an int32 for every position that every sequence may reach, and indexes by int32.
    roomy = gpu_bytes >= 70 << 30 and model.max_length <= 1 << 18
    count = asked or (1024 if roomy else 256)
    if gpu_bytes and count * model.max_length >= 1 << 31:
        raise LoadError(
            f"on a GPU, max_num_seqs={count} times max_model_len={model.max_length} must be below "
            f"2^31; lower either"
        )
    return count


def max_step_tokens(asked: int | None, model: Model, device: torch.device, stages: int) -> int:
    """How many tokens one step may compute."""
    least = model.max_length if model.no_chunking else 1
    if asked and asked < least:
        raise LoadError(
            f"this model takes each input in one step, so max_num_batched_tokens={asked} must be "
            f"at least max_model_len={least}; raise the one or lower the other"
        )
    # A CPU is at its peak rate well before 512, and a longer step only holds up those who decode.
    # A pipeline has a step in each stage, and stands partly idle while the first and last pass.
    return asked or max(
        max(512 // stages, 128) if device.type == "cpu" else 8192, least, model.longest_span
    )
