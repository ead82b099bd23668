"""The settings of a model that embeds or classifies: its texts, and the pooling of its states."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from octavo.core.validation import Side

if TYPE_CHECKING:
    from octavo.ops import Activation

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""The ways of making one vector from a sequence's states, as sentence-transformers names them."""
ClassActivation = Literal["identity", "sigmoid", "softmax", "tanh"]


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
    rows: tuple[int, ...] = ()
    """If given, the layer is only these rows of the module, which has `outputs` of them."""

    @property
    def width(self) -> int:
        return len(self.rows) or self.outputs


@dataclass(frozen=True, kw_only=True)
class Classes:
    """What the outputs of a classifier's head mean."""

    labels: tuple[str, ...]
    activation: ClassActivation
    is_log_odds: bool = False
    """Whether the one logit is the difference of the head's two: those of "yes" and "no"."""
    is_qwen3_reranker: bool = False
    """Whether a pair without a template goes into that model's prompt."""
    padding: int | None = None
    """The token that a decoder's head passes over at the end of a prompt."""


@dataclass(frozen=True)
class Pooling:
    """How a model pools. `Pooler` applies `modes` and `head`, and the frontend the rest."""

    modes: tuple[PoolingMode, ...]
    """The vectors of these modes are concatenated."""
    head: tuple[DenseSpec, ...] = ()
    """The layers that the concatenated vector then passes through."""
    normalize: bool = True
    dimensions: int | None = None
    """How many dimensions to keep by default, after normalising."""
    max_length: int | None = None
    truncation_side: Side = "right"
    lower_case: bool = False
    prefix: str = ""
    """The text that goes before every input, or the system message of a `conversation`."""
    conversation: Conversation | None = None
    classes: Classes | None = None
    """None if the model embeds."""
