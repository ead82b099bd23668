"""All that shapes a rank's keys, values and states, other than the requests.

When in doubt, a thing is part of it: too much costs a miss, and too little a wrong answer.
"""

import hashlib
import inspect
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

import octavo
from octavo import _C, ops
from octavo.core.options import EngineOptions
from octavo.layers.attention import PagedAttention
from octavo.layers.base import CachingLayer, RecurrentLayer
from octavo.ops.runtime import fallbacks, invariance
from octavo.ops.runtime.devices import gpu_capability
from octavo.runner.model_instance import ModelInstance
from octavo.weights.identity import digest_of_files

_WITHOUT_EFFECT = {"model", "mmproj", "download_dir"}  # They only say where files are.
_WITHOUT_EFFECT |= {"generation_config", "override_generation_config"}
_FILES_WITHOUT_EFFECT = "generation_config.json", "tokenizer_config.json"
_LIBRARIES = "torch", "transformers", "pillow", "numpy"


def cache_identity(
    weights: str, instances: list[ModelInstance], options: EngineOptions, device: torch.device
) -> str:
    """A digest of it all, given the identity of the weights. A draft head may follow the model."""
    model, *heads = instances
    parts = [weights, _settings(options), _layout(model), _code(model), _kernels(device)]
    parts += [(_head_settings(options), _layout(head)) for head in heads]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _settings(options: EngineOptions) -> list[object]:
    """The options, and the config files of a folder. On the Hub, the revision is a commit."""
    model = {k: v for k, v in asdict(options.model).items() if k not in _WITHOUT_EFFECT}
    files = sorted(Path(options.model.model).expanduser().glob("*config*.json"))
    parallel, lora = options.parallel, options.lora
    return [
        model,
        digest_of_files(file for file in files if file.name not in _FILES_WITHOUT_EFFECT),
        (options.cache.block_size, options.cache.kv_cache_dtype),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        parallel.expert_parallel_size,
        (lora.enable_lora, lora.max_lora_rank),
        (options.media.mm_processor_kwargs, options.media.max_images > 0),
    ]


def _head_settings(options: EngineOptions) -> list[object]:
    speculation = options.drafting.speculation
    assert speculation
    folder = Path(speculation.model or options.model.model).expanduser()
    configs = digest_of_files(folder.glob("config.json"))
    return [speculation.revision, speculation.quantization, configs]


def _layout(instance: ModelInstance) -> list[object]:
    """The layers of this rank that cache, and how."""
    layout: list[object] = [instance.storage.dtype]
    for name, layer in instance.model.named_modules():
        if isinstance(layer, PagedAttention):
            layout.append((layer.group, layer.backend.name))
        if isinstance(layer, CachingLayer):
            layout.append((name, layer.cache_spec))
        if isinstance(layer, RecurrentLayer):
            layout.append((name, layer.state_spec))
    return layout


def _code(instance: ModelInstance) -> list[object]:
    """Octavo's own files, those of a plugin's modules, and the libraries' versions."""
    kinds = {type(module) for module in instance.model.modules()}
    others = {getattr(inspect.getmodule(kind), "__file__", None) for kind in kinds}
    own = [*sorted(Path(octavo.__file__).parent.rglob("*.py")), Path(_C.__file__)]
    plugins = sorted({Path(file) for file in others if file} - set(own))
    files = digest_of_files(own), sorted(digest_of_files([p]) for p in plugins if p.is_file())
    return [files, *map(version, _LIBRARIES)]


def _kernels(device: torch.device) -> list[object]:
    if not ops.is_gpu(device):
        return [ops.cpu_level()]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    choices = fallbacks.taken(), invariance.required()
    return [card, gpu_capability(device), ops.gpu_processors(device), *choices]
