"""LoRA adapters as PEFT saves them."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from octavo.weights.checkpoint import list_tensors
from octavo.weights.repository import LoadError, Repository

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\."
    r"(?:lora_(?P<side>[AB])\.weight|lora_embedding_(?P<table_side>[AB])|base_layer\.\w+)"
)
# Settings that only say how an adapter was made, or what its tensors say anyway. PEFT keeps gaining
# variants, so any other setting that is turned on is refused.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "eva_config", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
    "target_modules",
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations take their adapter out of the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Target(NamedTuple):
    """The shape of a module that an adapter may change."""

    outputs: int
    inputs: int


class Pair(NamedTuple):
    """A module's two float32 LoRA matrices. Its weight gains `b @ a`."""

    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class LoraWeights:
    """An adapter's matrices by module, and a digest that identifies their contents."""

    digest: str
    pairs: dict[str, Pair]
    base_copies: dict[str, Tensor]
    """Tensors of the base model, which PEFT saves beside an adapter of an embedding or head."""
    skipped: tuple[str, ...] = ()
    """The modules that it changes in parts that take no adapter."""


class _Scaling(msgspec.Struct):
    lora_alpha: float = 8
    r: int = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def of(self, module: str) -> tuple[int, float]:
        """A module's rank and scale."""

        def setting(patterns: Mapping[str, Any] | None, default: Any) -> Any:
            matching = (key for key in patterns or () if re.fullmatch(rf"(.*\.)?({key})", module))
            return (patterns or {}).get(next(matching, ""), default)

        rank = setting(self.rank_pattern, self.r)
        alpha = setting(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(
    repository: Repository,
    find: Callable[[str], tuple[str, Target] | None],
    max_rank: int,
    is_skipped: Callable[[str], bool],
) -> LoraWeights:
    """Read an adapter. `find` gives a module's name in the model, and its shape.

    `is_skipped` says whether a module is in a part that takes no adapter, such as a vision tower.
    """
    path, scaling = str(repository), _read_config(repository)
    if repository.has("new_embeddings.safetensors"):
        raise _refused(path, "new_embeddings.safetensors")
    file = repository.find("adapter_model.safetensors") or repository.find("adapter_model.bin")
    if file is None:
        raise LoadError(f"the adapter {path} has no adapter_model.safetensors or .bin; add it")

    sides: dict[str, dict[str, Tensor]] = defaultdict(dict)
    copies = {}
    for name, read in list_tensors(file):
        if not (match := _TENSOR.fullmatch(name)):
            raise _refused(path, f"the tensor {name}")
        if side := match["side"] or match["table_side"]:
            sides[match["module"]][side] = read().float().clone()
        else:
            copies[f"{match['module']}.{name.rpartition('.')[2]}"] = read()
    if not sides:
        raise LoadError(f"the adapter {path} has no lora_A or lora_B tensors; save it again")

    pairs, skipped, digest = {}, [], hashlib.sha256()
    for module, found in sorted(sides.items()):
        if (target := find(module)) is None:
            if is_skipped(module):
                skipped.append(module)
                continue
            raise LoadError(
                f"the adapter {path} changes {module}, which is no linear layer or embedding of "
                f"this model that takes adapters; use the base model that it was trained on, or "
                f"merge the two"
            )
        try:
            pair = pairs[target[0]] = _pair(found, target[1], *scaling.of(module), max_rank)
        except (ValueError, ArithmeticError, re.error) as error:
            raise LoadError(f"{module} of the adapter {path}: {error}") from None
        digest.update(f"{target[0]}:{len(pair.a)}".encode())
        for tensor in pair:
            digest.update(tensor.contiguous().numpy().data)
    if not pairs:
        raise LoadError(
            f"the adapter {path} changes only parts of the model that take no adapter, such as "
            f"{min(sides)}; leave it out"
        )
    return LoraWeights(digest.hexdigest(), pairs, copies, tuple(skipped))


def _read_config(repository: Repository) -> _Scaling:
    values = repository.read_json("adapter_config.json")
    if values is None:
        raise LoadError(f"{repository} has no adapter_config.json; name a folder that PEFT saved")
    for key, value in values.items():
        known = key in _HARMLESS or key in _Scaling.__struct_fields__
        if value and not known and value not in _ALLOWED.get(key, ()):
            raise _refused(str(repository), f"{key}={value!r}")
    try:
        return msgspec.convert(values, _Scaling)
    except msgspec.ValidationError as error:
        raise LoadError(f"adapter_config.json of {repository}: {error}; mend it") from None


def _pair(sides: dict[str, Tensor], target: Target, rank: int, scale: float, most: int) -> Pair:
    shapes = {side: list(tensor.shape) for side, tensor in sides.items()}
    expected = {"A": [rank, target.inputs], "B": [target.outputs, rank]}
    if shapes != expected:
        raise ValueError(
            f"its tensors have the shapes {shapes}, but this model and adapter_config.json imply "
            f"{expected}; use the base model and vocabulary that it was trained on"
        )
    if rank > most:
        raise ValueError(f"its rank {rank} is over max_lora_rank={most}; raise that")
    pair = Pair(sides["A"], sides["B"] * scale)
    if not all(tensor.isfinite().all() for tensor in pair):
        raise ValueError("it holds numbers that are not finite; train or save it again")
    return pair


def _refused(path: str, what: str) -> LoadError:
    return LoadError(
        f"the adapter {path} has {what}, which is not implemented; merge it into its base model "
        f"with PEFT's merge_and_unload, and load that"
    )
