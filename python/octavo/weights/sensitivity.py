"""Which matrices keep eight bits when a model is quantised to four as it loads.

Rounding errors in a few matrices cause over half of the damage to a model's output:

- Those of values and keys, since every later token reads them, and several query heads may.
- The down projections of the first and last blocks, which write and then erase the huge
  activations that attention uses as a sink.
- All of the last MLP, whose output no later block can correct.
"""

import re
from dataclasses import dataclass
from typing import Any

from octavo.weights.repository import Repository

_IN_A_BLOCK = re.compile(r"\w+(?:\.decoder)?\.(?:layers|h)\.(\d+)\.(.+)")
_DOWN = re.compile(r"(^|\.)(down_proj|mlp\.c_proj|fc2|dense_4h_to_h|w2|output_linear)$")
_UP = re.compile(r"(^|\.)((gate|up|gate_up)_proj|c_fc|fc1|dense_h_to_4h|w[13]|input_linear)$")


@dataclass(frozen=True)
class SensitiveModules:
    """The set of those modules' names. They hold about a tenth of the blocks' weights."""

    blocks: int = 0
    shares_keys: bool = False
    """Whether query heads share keys. Otherwise keys are too many for what they gain."""

    @staticmethod
    def of(config: Any, repository: Repository) -> "SensitiveModules":
        # The file has the usual counts of heads. The config raises if any layer has others.
        stored = repository.read_json("config.json") or {}
        stored = stored.get("text_config") or stored
        heads, kv_heads = stored.get("num_attention_heads"), stored.get("num_key_value_heads")
        blocks = getattr(config.get_text_config(), "num_hidden_layers", 0)
        return SensitiveModules(blocks, kv_heads not in (None, heads))

    def __contains__(self, module: object) -> bool:
        if not (match := _IN_A_BLOCK.fullmatch(str(module))) or ".experts." in match[0]:
            return False
        block, name = int(match[1]), match[2]
        if _DOWN.search(name):
            return not self.blocks // 10 <= block < self.blocks - round(self.blocks / 15)
        if _UP.search(name):
            return block == self.blocks - 1 and self.blocks >= 10
        return name.endswith(".v_proj") or (self.shares_keys and name.endswith(".k_proj"))
