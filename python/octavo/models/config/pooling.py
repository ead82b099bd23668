"""The settings of a model that embeds: how its texts are prepared, and its states pooled."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from octavo.ops import Activation

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""The ways of making one vector from a sequence's states, as sentence-transformers names them."""


@dataclass(frozen=True)
class Conversation:
    """The settings of a model that embeds a text as a user's message, through the chat template."""

    format: Literal["auto", "flat", "structured"]
    """Whether a message's content is a string, or a list of parts."""
    keywords: dict[str, Any]
    """Keywords for the template."""
    keeps_ending: bool
    """Whether truncation spares what the template puts after the text."""


@dataclass(frozen=True, kw_only=True)
class DenseSpec:
    """One layer of a pooler's head: `activation(linear(x))`, with or without a residual."""

    name: str
    """The linear layer's module in the checkpoint."""
    outputs: int
    bias: bool = True
    activation: "Activation" = "identity"
    residual: str | None = None
    """If the input is added to the output: the module that projects it where the widths differ."""


@dataclass(frozen=True)
class Pooling:
    """How a model embeds. `Pooler` applies `modes` and `head`, and the frontend the rest."""

    modes: tuple[PoolingMode, ...]
    """The vectors of these modes are concatenated."""
    head: tuple[DenseSpec, ...] = ()
    """The layers that the concatenated vector then passes through."""
    normalize: bool = True
    dimensions: int | None = None
    """How many dimensions to keep by default, after normalising."""
    max_length: int | None = None
    truncates_left: bool = False
    """Whether a truncated text loses its beginning."""
    lower_case: bool = False
    prefix: str = ""
    """The text that goes before every input, or the system message of a `conversation`."""
    conversation: Conversation | None = None
