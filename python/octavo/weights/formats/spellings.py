"""The other names that a quantisation config may have for a model's modules.

Models use transformers' present names. For a mixture of experts, a config may use those, the
original ones, or the original name for a block and the present ones for its experts, whatever the
tensors beside it are called. And it may have another root than `model.`.
"""

import re
from collections.abc import Callable, Iterator

_BLOCK = {r"\.mlp\.": ".block_sparse_moe."}
_W123 = {r"\.gate_proj$": ".w1", r"\.down_proj$": ".w2", r"\.up_proj$": ".w3"}
_NUMBERED = [_BLOCK, _W123]
_STACKED = [
    _BLOCK | {r"\.gate$": ".router.layer"},
    {
        r"\.experts\.(\d+\.)?(gate|up|gate_up)_proj$": ".input_linear",
        r"\.experts\.(\d+\.)?down_proj$": ".output_linear",
    },
]
_STEPS_BACK = {
    "granitemoe": _STACKED,
    "granitemoehybrid": _STACKED,
    "granitemoeshared": _STACKED,
    "lfm2_moe": [_W123],
    "minimax_m2": _NUMBERED,
    "mixtral": _NUMBERED,
    "phimoe": _NUMBERED,
}
_WRAPPED = "model.language_model.", "language_model.model."
"""The roots of the decoder in a model that has a vision tower."""
_OTHER_ROOTS = {"nemotron_h": ("backbone.",)}


class Spellings:
    """All the names that a config may have for a module.

    A rule that chooses a scheme applies if it matches any of them.
    """

    def __init__(self, module: str, model_type: str) -> None:
        names = [module]
        for step in _STEPS_BACK.get(model_type, ()):
            for pattern, original in step.items():
                module = re.sub(pattern, original, module)
            names.append(module)
        wrapped = _WRAPPED if module.startswith(("model.layers.", "model.embed_")) else ()
        roots = "model.", *_OTHER_ROOTS.get(model_type, wrapped)
        self._by_root = [[re.sub(r"^model\.", root, name) for name in names] for root in roots]

    def __iter__(self) -> Iterator[str]:
        return (name for names in self._by_root for name in names)

    def left_out(self, matches: Callable[[str], object]) -> bool:
        """Whether a rule that leaves modules out applies.

        It must match all the names under one root, since a pattern for "gate" was not written with
        gate_proj in mind.
        """
        return any(all(map(matches, names)) for names in self._by_root)
