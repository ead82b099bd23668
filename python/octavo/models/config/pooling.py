"""How a model's hidden states become one embedding, and how its texts are prepared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device)
    return (states * weights[:, None]).sum(0) / weights.sum()


MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}


@dataclass(frozen=True)
class Conversation:
    """A text is embedded as a user's message, through the chat template."""

    format: Literal["auto", "flat", "structured"]
    """Whether a message's content is a string, or a list of parts."""
    keywords: dict[str, Any]
    """For the template."""
    keeps_ending: bool
    """Whether truncation spares what the template puts after the text."""


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """Their results are joined."""
    normalize: bool = True
    dimensions: int | None = None
    """How many to keep by default, after normalising."""
    max_length: int | None = None
    truncates_left: bool = False
    """Whether a text that is cut loses its beginning."""
    lower_case: bool = False
    prefix: str = ""
    """Goes before every text, or is the system message."""
    conversation: Conversation | None = None

    def __call__(self, states: Tensor) -> Tensor:
        """From one sequence's `[tokens, width]`. The frontend cuts and normalises the result."""
        return torch.cat([MODES[mode](states.float()) for mode in self.modes])
