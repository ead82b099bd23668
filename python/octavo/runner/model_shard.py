"""One rank's part of a model, as the options describe it, before any weight is read."""

from dataclasses import replace
from pathlib import Path

import torch

from octavo.core.options import EngineOptions
from octavo.layers.collectives import ParallelState
from octavo.layers.expert_parallel import Exchange
from octavo.models.build import build_model
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.models.config.images import why_text_only
from octavo.models.decoder import Decoder, native_decoder
from octavo.models.transforms.expert_parallel import connect_experts, keep_experts, sparse_mlps
from octavo.models.transforms.lora import AdapterReader
from octavo.models.transforms.pipeline_parallel import Stage, plan_stages
from octavo.models.transforms.tensor_parallel import check_shards, keep_shard
from octavo.runner.hooks.rotary import rotary_regimes
from octavo.runner.memory.cache_groups import choose_cache_dtype, page_size, plan_groups
from octavo.runner.memory.state_storage import recurrent_layers
from octavo.weights.formats import Quantization
from octavo.weights.repository import LoadError, Repository
from octavo.weights.sharded import Manifest, Saving, ShardWriter, read_manifest


class ModelShard:
    """One rank's part of the model, without weights. On every rank alike, it raises `LoadError` if
    the parallel sizes do not fit the model.
    """

    def __init__(self, options: EngineOptions, parallel: ParallelState) -> None:
        self.repository, self._layout = Repository(options.model), options.parallel
        self.quantization, manifest = options.model.quantization, None
        if options.model.load_format == "sharded_state":
            manifest = self._saved_for(parallel)
            self.quantization = manifest.quantization
        config = read_config(self.repository)
        self.dtype = resolve_dtype(config, options.model.dtype)
        model = build_model(config, replace(options.model, quantization=self.quantization))
        self.model = model
        self.text_only = hasattr(model, "tower") and why_text_only(config, options) is not None
        if self.text_only:
            model.drop_tower()
        choose_cache_dtype(model, options.cache, self.dtype)
        # These must be the same on every rank, so they come from the whole model.
        self.groups, self.rotary = plan_groups(model), rotary_regimes(model)
        self.page_size = page_size(model, options.cache)
        self.recurrent = bool(recurrent_layers(model))
        self.adapters = AdapterReader(model, options) if options.lora.enable_lora else None
        self.stage: Stage | None = None
        self.blocks_by_stage = [len(model.blocks) if isinstance(model, Decoder) else 0]
        if parallel.stages > 1:
            decoder = native_decoder(model, "pipeline_parallel_size")
            self.blocks_by_stage = (
                manifest.stages if manifest else plan_stages(decoder, parallel.stages)
            )
        divides_experts = options.parallel.expert_parallel_size > 1
        if divides_experts:
            keep_experts(native_decoder(model, "enable_expert_parallel"), parallel)
        if parallel.shards > 1:
            check_shards(native_decoder(model, "tensor_parallel_size"), parallel.shards)
        if parallel.stages > 1:
            self.stage = Stage(decoder, self.blocks_by_stage, parallel.stage)
        if parallel.shards > 1:
            keep_shard(native_decoder(model, "tensor_parallel_size"), parallel)
        self.exchange: Exchange | None = None
        if divides_experts:
            decoder = native_decoder(model, "enable_expert_parallel")
            self.exchange = connect_experts(decoder, parallel)

    def other_sizes(self, held: int, device: torch.device, shared: bool) -> dict[str, int]:
        """What its `held` bytes would be with other options, by what asks for that. In memory that
        is `shared` with the other replicas, all the experts would still be there.
        """
        sizes, model, layout = self._quantized_sizes(held, device), self.model, self._layout
        if layout.engines > 1 and not shared and isinstance(model, Decoder):
            layers = (mlp.experts for mlp in sparse_mlps(model))
            routed = sum(x.weight_bytes(self.dtype, device, model.quantization) for x in layers)
            sizes["enable_expert_parallel=True"] = held - routed + routed // layout.engines
        return sizes

    def _quantized_sizes(self, held: int, device: torch.device) -> dict[str, int]:
        if sizes := self.repository.gguf_sizes():
            return {name: size * held // sizes.chosen for name, size in sizes.others.items()}
        own, layers = self.model.quantization, self.model.layers()
        if own.format or self.repository.options.load_format == "sharded_state":
            return {}
        config = read_config(self.repository)
        ways = {n: Quantization.at_loading(n, config, self.repository) for n in ("int8", "int4")}
        return {
            f"quantization={name!r}": sum(
                each.weight_bytes(self.dtype, device, way) for each in layers
            )
            for name, way in ways.items()
        }

    def _saved_for(self, parallel: ParallelState) -> Manifest:
        manifest = read_manifest(self.repository)
        shards, stages = manifest.tensor_parallel_size, len(manifest.stages)
        if (divided := manifest.expert_parallel_size) != self._layout.expert_parallel_size:
            how = f"enable_expert_parallel=True and data_parallel_size={divided // shards}"
            raise LoadError(
                f"{self.repository} was saved with tensor_parallel_size={shards} and "
                f"{how if divided > 1 else 'enable_expert_parallel=False'}; pass those, or save "
                f"it again from the original model"
            )
        if (shards, stages) != (parallel.shards, parallel.stages):
            raise LoadError(
                f"{self.repository} was saved with tensor_parallel_size={shards} and "
                f"pipeline_parallel_size={stages}, not {parallel.shards} and {parallel.stages}; "
                f"pass those, or save it again from the original model"
            )
        if self.quantization not in (None, manifest.quantization):
            raise LoadError(
                f"{self.repository} was saved with quantization={manifest.quantization!r}, and "
                f"cannot be quantised anew; leave the option out"
            )
        return manifest


@torch.inference_mode()
def save_shard(
    options: EngineOptions,
    parallel: ParallelState,
    device: torch.device,
    folder: Path,
    part_bytes: int,
) -> None:
    """Save one rank's weights. Each layer is read again, since packing cannot be undone."""
    shard, writer = ModelShard(options, parallel), ShardWriter(folder, parallel.rank, part_bytes)
    loader = shard.model.open_weights(shard.repository, shard.dtype, device)
    saving = Saving(**vars(loader), keep=writer.add)
    for layer in shard.model.layers():
        unloaded = dict(vars(layer))
        layer.load(saving)
        layer.__dict__ = unloaded
    writer.flush()
