"""What a model's generation_config.json says about generating from it."""

from dataclasses import dataclass
from typing import Any

from octavo.core.sampling_params import SamplingParams
from octavo.core.validation import InvalidValue, checked
from octavo.models.config import read_config
from octavo.weights.repository import LoadError, Repository

# Its names, and ours.
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_tokens: frozenset[int]
    sampling: dict[str, Any]
    """Keywords of `SamplingParams`."""

    @staticmethod
    def load(repository: Repository, tokenizer_eos: int | None) -> "GenerationDefaults":
        values = repository.read_json("generation_config.json") or {}
        eos = values.get("eos_token_id")
        if eos is None:
            eos = getattr(read_config(repository), "eos_token_id", None)
        sampling = {ours: values[k] for k, ours in _SAMPLING.items() if values.get(k) is not None}
        try:
            eos = checked("eos_token_id", eos, int | list[int] | None)
            SamplingParams(**sampling)
        except InvalidValue as error:
            raise LoadError(f"mend the generation_config.json of {repository}: {error}") from None
        tokens = [*(eos if isinstance(eos, list) else [eos]), tokenizer_eos]
        return GenerationDefaults(frozenset(t for t in tokens if t is not None), sampling)
