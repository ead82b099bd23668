"""Quantised checkpoints. A format reads its tensors into the canonical weights of `octavo.ops`."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

import torch

from octavo import ops
from octavo.weights.formats.awq import Awq
from octavo.weights.formats.base import Format, parse, refused
from octavo.weights.formats.compressed_tensors import CompressedTensors
from octavo.weights.formats.fp8 import Fp8
from octavo.weights.formats.gguf import Gguf
from octavo.weights.formats.gptq import Gptq
from octavo.weights.formats.modelopt import ModelOpt
from octavo.weights.formats.mxfp4 import Mxfp4
from octavo.weights.repository import LoadError, Repository
from octavo.weights.rounding import INT4, Scheme
from octavo.weights.sensitivity import SensitiveModules

Role = Literal["block", "head", "exact"]
"""What a matrix is for. An `exact` one, such as a router's, is never quantised at load."""

_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gguf": Gguf,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
# vLLM's other names choose among its kernels. Here the checkpoint and the device do.
_ALIASES = {
    "awq_marlin": "awq",
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gptq_marlin": "gptq",
    "gptq_marlin_24": "gptq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "sparseml": "compressed-tensors",
}
_AT_LOAD = {
    "int8": Scheme("int8", inputs=ops.InputScaling()),
    "int4": INT4,
    "fp8": Scheme("fp8", inputs=ops.InputScaling()),
}
_WIDER_ON_A_GPU = Scheme("grouped", bits=8, group_size=INT4.group_size)
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


@dataclass(frozen=True)
class Quantization:
    """The format of a checkpoint, or the scheme to apply to an ordinary one, or neither."""

    format: Format | None = None
    at_load: Scheme | None = None
    wider: Container[str] = ()
    """The modules that get eight bits, where `at_load` has four."""

    @staticmethod
    def at_loading(name: str, config: Any, repository: Repository) -> "Quantization":
        """What the `quantization` option asks for, of a model whose checkpoint holds floats."""
        wider = SensitiveModules.of(config, repository) if name == "int4" else ()
        return Quantization(at_load=_AT_LOAD[name], wider=wider)

    def scheme(self, module: str, role: Role, device: torch.device) -> Scheme | None:
        if self.format:
            is_covered = role == "block" or self.format.covers_every_role
            return self.format.scheme(module) if is_covered else None
        if not self.at_load or role == "exact":
            return None
        is_wider = module in self.wider
        if ops.is_gpu(device):
            return None if role == "head" else _WIDER_ON_A_GPU if is_wider else self.at_load
        # A small model's head is a third of what a CPU reads for each token. Four bits hurt there.
        has_eight_bits = is_wider or role == "head" or self.at_load.kind == "int8"
        return Scheme("rotated") if has_eight_bits else self.at_load


def find_quantization(config: Any, repository: Repository) -> Quantization:
    """A model's quantisation, from its config and the `quantization` option. No weight is read."""
    asked = repository.options.quantization
    if asked and asked not in (known := sorted({*_AT_LOAD, *_FORMATS, *_ALIASES})):
        raise LoadError(
            f"quantization={asked!r} is not implemented. Use one of {', '.join(known)}."
        )
    method, values = _stored(config, repository)
    if method is None and asked == "gguf" and repository.gguf:  # A file of floats.
        return Quantization()
    if method is None:
        if asked and asked not in _AT_LOAD:
            raise LoadError(
                f"quantization={asked!r}, but {repository} is not a quantised checkpoint. To "
                f"quantise it as it loads, use one of {', '.join(_AT_LOAD)}."
            )
        return Quantization.at_loading(asked, config, repository) if asked else Quantization()
    if (name := _ALIASES.get(method, method)) not in _FORMATS:
        raise refused(f"quant_method {method!r}")
    if asked and _ALIASES.get(asked, asked) != name:
        raise LoadError(
            f"quantization={asked!r}, but {repository} is already quantised with {method}. "
            f"Leave the option out."
        )
    format = _FORMATS[name](values)
    format.model_type = config.model_type
    return Quantization(format)


def _stored(config: Any, repository: Repository) -> tuple[str | None, dict[str, Any]]:
    for key, method in ("quantization_config", None), ("compression_config", "compressed-tensors"):
        if values := getattr(config, key, None) or getattr(config.get_text_config(), key, None):
            values = parse(values, dict[str, Any])
            values |= parse(values.get("quantization_config") or {}, dict[str, Any])  # SparseML
            method = "modelopt" if "quant_algo" in values else method  # Some omit quant_method.
            return str(values.get("quant_method", method)).lower(), values
    for name, method in SIDE_FILES.items():
        if values := repository.read_json(name):
            return str(values.get("quant_method", method)).lower(), values
    return None, {}
