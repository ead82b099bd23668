"""A checkpoint's tensors under the names and in the shapes of transformers' modules.

transformers' own rules say how. They run when a tensor is read, so one result is held at a time.
"""

import re
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from octavo.models.blocks.experts import MIXTRAL_EXPERTS, STACKED_EXPERTS
from octavo.weights.checkpoint import Readers
from octavo.weights.repository import LoadError

_EXPERT_MATRICES = {
    "gate_up_proj": (["gate_proj", "up_proj"], ["w1", "w3"]),
    "down_proj": (["down_proj"], ["w2"]),
}


def converted(stored: Readers, skeleton: Any, quantized: bool) -> Readers:
    """The tensors of the model `skeleton`, which is on the meta device, from the `stored` ones."""
    rules = get_model_conversion_mapping(skeleton)
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [r for r in rules if isinstance(r, WeightConverter) and not _stacks_experts(r)]
    by_source = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted, base = skeleton.state_dict(), skeleton.base_model_prefix

    readers: Readers = {}
    # By the first tensor that a rule makes: those that it takes, each with its pattern.
    jobs: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, base, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if pattern is None:
            readers[target] = stored[name]
        elif quantized:
            raise LoadError(
                f"transformers rearranges {name} as it loads, which cannot be done to quantised "
                f"weights. Use a 16-bit checkpoint, with the quantization option."
            )
        else:
            jobs.setdefault(target, []).append((name, pattern))

    @lru_cache(maxsize=2)  # Each expert reads both of its block's stacks.
    def results(first: str) -> dict[str, Any]:
        rule = deepcopy(by_source[jobs[first][0][1]])
        for name, pattern in jobs[first]:
            rule.add_tensor(first, name, pattern, stored[name])
        return dict(rule.convert(first, model=skeleton, config=skeleton.config))

    def read(first: str, name: str) -> Tensor:
        result = results(first)[name]
        return result[0] if isinstance(result, list) else result

    for first, sources in jobs.items():
        targets = by_source[sources[0][1]].target_patterns
        for name in (first.replace(targets[0], each) for each in targets):
            readers[name] = partial(read, first, name)

    head = getattr(skeleton.get_output_embeddings(), "weight", None)  # Our layers tie this one.
    for name, source in skeleton.get_expanded_tied_weights_keys(all_submodels=True).items():
        if source in readers and skeleton.get_parameter_or_buffer(name) is not head:
            readers.setdefault(name, readers[source])
    for pattern, spelling in (MIXTRAL_EXPERTS | STACKED_EXPERTS).items():
        readers = {re.sub(pattern, spelling, name): read for name, read in readers.items()}
    return readers


def _stacks_experts(rule: Any) -> bool:
    """Whether a rule only stacks experts that our loader reads one by one, quantised or not."""
    parent, _, stack = rule.target_patterns[0].rpartition(".")
    parent = parent.removeprefix(".")
    sources = [each.replace("\\", "").removeprefix(".") for each in rule.source_patterns]
    steps = {type(step).__name__ for step in rule.operations}
    return steps <= {"MergeModulelist", "Concatenate"} and any(
        sources == [f"{parent}.*.{part}.weight" for part in parts]
        for parts in _EXPERT_MATRICES.get(stack, ())
    )
