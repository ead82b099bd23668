"""How a user names an adapter."""

from dataclasses import dataclass

from octavo.core.validation import Positive, check_fields


@dataclass(frozen=True)
class LoRARequest:
    """Only the path matters: an adapter is known by its weights, whatever its name and id."""

    lora_name: str
    lora_int_id: Positive
    lora_path: str
    """A folder that PEFT saved, or a Hugging Face model id."""

    def __post_init__(self) -> None:
        check_fields(self)
