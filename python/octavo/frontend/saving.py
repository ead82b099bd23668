"""Saving a sharded checkpoint: the ranks write its weights, and the frontend the rest."""

import shutil
import uuid
from pathlib import Path

import msgspec

from octavo.core.options import EngineOptions
from octavo.core.validation import InvalidValue
from octavo.engine.engine import Executor
from octavo.frontend.saved_files import saved_files
from octavo.layers.collectives import ParallelState
from octavo.models.registry import is_fallback
from octavo.runner.model_shard import ModelShard
from octavo.weights.sharded import MANIFEST, Manifest, shard_name

_RESERVED = "lost+found"  # An empty file system has it.


def save_sharded_state(executor: Executor, options: EngineOptions, to: Path, size: int) -> None:
    """Write the checkpoint to a hidden folder and then move it, so it is whole or absent."""
    if options.model.load_format == "sharded_state":
        raise InvalidValue("this model is a sharded checkpoint already; copy its folder", "path")
    if to.exists() and not to.is_dir():
        raise InvalidValue(f"{to} is not a folder; choose another path", "path")
    if present := {each.name for each in to.glob("*")} - {_RESERVED}:
        raise InvalidValue(
            f"{to} is not an empty folder: it has {min(present)}; choose another", "path"
        )
    parallel = options.parallel
    shard = ModelShard(options, ParallelState.of(parallel))
    # A folder that exists is filled, not replaced: it may be a mount point, or a working folder.
    fills = to.exists()
    staging = (to if fills else to.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        for name, content in saved_files(options).items():
            _write(staging, name, content, to)
        executor.save(str(staging), size)
        ranks = range(parallel.world_size)
        files = [sorted(file.name for file in staging.glob(shard_name(r, "*"))) for r in ranks]
        if not all(files):
            raise OSError(f"rank {files.index([])} cannot write to {to}; use a shared file system")
        manifest = Manifest(
            tensor_parallel_size=parallel.tensor_parallel_size,
            stages=shard.blocks_by_stage,
            quantization=shard.quantization,
            files=files,
            text_only=shard.text_only,
            expert_parallel_size=parallel.expert_parallel_size,
            fallback=is_fallback(shard.model),
        )
        _write(staging, MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)), to)
        if fills:  # Nothing loads without the manifest, so that goes last.
            for each in sorted(staging.iterdir(), key=lambda each: each.name == MANIFEST):
                each.rename(to / each.name)
        else:
            staging.rename(to)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write(staging: Path, name: str, content: bytes, to: Path) -> None:
    try:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).write_bytes(content)
    except OSError as error:
        raise OSError(
            f"cannot write {to / name} ({error.strerror}); make room, or choose another path"
        ) from None
