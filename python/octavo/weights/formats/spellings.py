"""The other names that a quantisation config may have for the modules of a mixture of experts.

Models use transformers' present names. A config may use those, the original ones, or the original
name for a block and the present ones for its experts, whatever the tensors beside it are called.
"""

import re

_BLOCK = {r"\.mlp\.": ".block_sparse_moe."}
_NUMBERED = [_BLOCK, {r"\.gate_proj$": ".w1", r"\.down_proj$": ".w2", r"\.up_proj$": ".w3"}]
_STACKED = [
    _BLOCK | {r"\.gate$": ".router.layer"},
    {
        r"\.experts\.(\d+\.)?(gate|up|gate_up)_proj$": ".input_linear",
        r"\.experts\.(\d+\.)?down_proj$": ".output_linear",
    },
]
_STEPS_BACK = {
    "granitemoe": _STACKED,
    "granitemoeshared": _STACKED,
    "minimax_m2": _NUMBERED,
    "mixtral": _NUMBERED,
    "phimoe": _NUMBERED,
}


def spellings(module: str, model_type: str) -> list[str]:
    names = [module]
    for step in _STEPS_BACK.get(model_type, ()):
        for pattern, original in step.items():
            module = re.sub(pattern, original, module)
        names.append(module)
    return names
