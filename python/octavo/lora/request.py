"""vLLM's path to `LoRARequest`."""

from octavo.core.lora_request import LoRARequest as LoRARequest
