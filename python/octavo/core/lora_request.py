"""How a user names an adapter."""

from dataclasses import dataclass

from octavo.core.validation import Positive, check_fields


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its weights. A new name or id only has the Hub asked for it again."""

    lora_name: str
    lora_int_id: Positive
    lora_path: str
    """A folder that PEFT saved, or a Hugging Face model id."""

    def __post_init__(self) -> None:
        check_fields(self)
