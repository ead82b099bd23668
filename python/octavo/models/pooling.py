"""How a model's hidden states become one embedding, as sentence-transformers' files say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.config import unsupported
from octavo.weights.repository import LoadError, Repository


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device)
    return (states * weights[:, None]).sum(0) / weights.sum()


_MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}
# Older files have a flag for each mode, and mean them in this order.
_FLAGS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"
_MODE_OF_FLAG = dict(zip((*_FLAGS, "lasttoken"), _MODES, strict=True))


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """Their results are joined."""
    normalize: bool = True
    max_length: int | None = None
    lower_case: bool = False
    prefix: str = ""
    """Goes before every text."""

    def __call__(self, states: Tensor) -> Tensor:
        """From one sequence's `[tokens, width]`. The frontend cuts and normalises the result."""
        return torch.cat([_MODES[mode](states.float()) for mode in self.modes])


def read_pooling(repository: Repository) -> Pooling | None:
    """None if the model was not saved by sentence-transformers."""
    modules = repository.read_json("modules.json", list)
    if modules is None:
        return None
    try:
        folders = {each["type"].rpartition(".")[2]: each["path"] for each in modules}
    except (AttributeError, KeyError, TypeError):
        raise LoadError(f"modules.json of {repository} must list types and paths") from None
    for kind in folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise unsupported("the modules.json type", kind, "Transformer, Pooling, Normalize")
    name = f"{folders.get('Pooling', '1_Pooling')}/config.json"
    if (pooling := repository.read_json(name)) is None:
        raise LoadError(f"{repository} has a modules.json but no {name}; download it")

    text = repository.read_json("sentence_bert_config.json") or {}
    tokenizer = repository.read_json("tokenizer_config.json") or {}
    prompts = repository.read_json("config_sentence_transformers.json") or {}
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
    if prefix and not pooling.get("include_prompt", True):
        raise unsupported("include_prompt", False, "true, where there is a default prompt")
    return Pooling(
        modes=_modes(pooling),
        normalize="Normalize" in folders,
        max_length=text.get("max_seq_length") or tokenizer.get("model_max_length"),
        lower_case=bool(text.get("do_lower_case")),
        prefix=prefix,
    )


def _modes(values: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _MODE_OF_FLAG.items() if values.get(f"pooling_mode_{flag}")]
    named = values.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    for mode in modes:
        if mode not in _MODES:
            raise unsupported("pooling_mode", mode, ", ".join(_MODES))
    return modes
