"""The argument by which a user names a LoRA adapter."""

from dataclasses import dataclass, field

from octavo.core.validation import Positive, check_fields


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter to apply to a request.

    Adapters are told apart by their weights. A new name or id only repeats the look-up on the Hub.
    """

    lora_name: str
    lora_int_id: Positive
    lora_path: str
    """A folder that PEFT saved, or a Hugging Face model id."""
    base_model_name: str | None = None
    """Only a label: an adapter's base is always the engine's model."""
    load_inplace: bool = field(default=False, compare=False)
    """Read it anew, even if its files look the same or the Hub has been asked before."""

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
